/* Embeds CPython, starts one runtime, and streams a reply to a C callback on each of several threads.
 *
 *     make PYTHON=/path/to/venv/bin/python host
 *     ./host HuggingFaceTB/SmolLM2-135M-Instruct "Name a river." "Name a city."
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>

enum { MAX_PROMPTS = 64, MAX_TOKENS = 32 };

typedef void (*TextCallback)(int request, const char *text, size_t size);

typedef struct {
    int number, failed;
    const char *prompt;
    PyObject *runtime;
    TextCallback on_text;
    pthread_t thread;
} Request;

/* One line for each piece, as the replies interleave. */
static void print_text(int request, const char *text, size_t size) {
    flockfile(stdout);
    printf("%d|", request);
    for (size_t i = 0; i < size; i++) putchar((unsigned char)text[i] < ' ' ? ' ' : text[i]);
    putchar('\n');
    fflush(stdout);
    funlockfile(stdout);
}

/* iter(runtime.blocking.stream([{"role": "user", "content": prompt}], ...)) */
static PyObject *open_stream(const Request *request) {
    PyObject *blocking = NULL, *method = NULL, *arguments = NULL, *options = NULL, *stream = NULL, *pieces = NULL;
    if ((blocking = PyObject_GetAttrString(request->runtime, "blocking")) &&
        (method = PyObject_GetAttrString(blocking, "stream")) &&
        (arguments = Py_BuildValue("([{ssss}])", "role", "user", "content", request->prompt)) &&
        (options = Py_BuildValue("{sisd}", "max_tokens", MAX_TOKENS, "temperature", 0.0)) &&
        (stream = PyObject_Call(method, arguments, options)))
        pieces = PyObject_GetIter(stream);
    Py_XDECREF(stream);
    Py_XDECREF(options);
    Py_XDECREF(arguments);
    Py_XDECREF(method);
    Py_XDECREF(blocking);
    return pieces;
}

/* A thread holds the GIL only to pass a piece on: it waits, and runs its callback, without it. */
static void *run_request(void *pointer) {
    Request *request = pointer;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *piece, *pieces = open_stream(request);
    while (!PyErr_Occurred() && (piece = PyIter_Next(pieces))) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(piece, &size);
        if (text) {
            Py_BEGIN_ALLOW_THREADS
            request->on_text(request->number, text, (size_t)size);
            Py_END_ALLOW_THREADS
        }
        Py_DECREF(piece);
    }
    if ((request->failed = PyErr_Occurred() != NULL)) PyErr_Print();
    Py_XDECREF(pieces);
    PyGILState_Release(gil);
    return NULL;
}

/* Call it without the GIL. Returns whether any request failed. */
static int run_requests(PyObject *runtime, char **prompts, int count) {
    Request requests[MAX_PROMPTS];
    int started = 0, failed = 0;
    for (; started < count; started++) {
        Request *request = &requests[started];
        *request = (Request){.number = started, .prompt = prompts[started], .runtime = runtime, .on_text = print_text};
        if (pthread_create(&request->thread, NULL, run_request, request)) {
            fputs("cannot start a thread\n", stderr);
            failed = 1;
            break;
        }
    }
    for (int i = 0; i < started; i++) {
        pthread_join(requests[i].thread, NULL);
        failed |= requests[i].failed;
    }
    return failed;
}

static void start_python(void) {
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    config.install_signal_handlers = 0; /* Signals stay with the host. */
    /* The interpreter finds a virtual environment from the path of that environment's python. */
    PyStatus status = PyConfig_SetBytesString(&config, &config.program_name, PYTHON_EXECUTABLE);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) Py_ExitStatusException(status);
}

int main(int argc, char **argv) {
    if (argc < 3 || argc - 2 > MAX_PROMPTS) {
        fprintf(stderr, "usage: %s MODEL PROMPT... (at most %d prompts)\n", argv[0], MAX_PROMPTS);
        return 2;
    }
    start_python();
    int failed = 0;
    PyObject *package = PyImport_ImportModule("apollia_core");
    PyObject *runtime = package ? PyObject_CallMethod(package, "Runtime", "s", argv[1]) : NULL;
    if (runtime) {
        Py_BEGIN_ALLOW_THREADS
        failed = run_requests(runtime, argv + 2, argc - 2);
        Py_END_ALLOW_THREADS
        Py_XDECREF(PyObject_CallMethod(runtime, "close", NULL));
    }
    if (PyErr_Occurred()) {
        PyErr_Print();
        failed = 1;
    }
    Py_XDECREF(runtime);
    Py_XDECREF(package);
    return Py_FinalizeEx() < 0 || failed;
}
