# PYTHON is that of an environment with apollia_core, and for relay.pyx Cython and setuptools.
PYTHON ?= python3
config = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("$1") or "")')

ifeq ($(call config,Py_ENABLE_SHARED),1)
LIBPYTHON = -L$(call config,LIBDIR) -Wl,-rpath,$(call config,LIBDIR) -lpython$(call config,LDVERSION)
else
# Extension modules look Python's functions up in the program, so it holds and exports them all.
LIBPYTHON = -no-pie $(call config,LINKFORSHARED) \
	-Wl,--whole-archive $(call config,LIBPL)/$(call config,LIBRARY) -Wl,--no-whole-archive $(call config,MODLIBS)
endif

SUFFIX := $(call config,EXT_SUFFIX)

all: host relay$(SUFFIX)

host: host.c
	$(CC) $(CFLAGS) -pthread -I$(call config,INCLUDEPY) \
		-DPYTHON_EXECUTABLE='"$(shell $(PYTHON) -c 'import sys; print(sys.executable)')"' \
		$< -o $@ $(LIBPYTHON) $(call config,LIBS) $(call config,SYSLIBS)

%$(SUFFIX): %.pyx
	$(PYTHON) -m Cython.Build.Cythonize --quiet --inplace $<
