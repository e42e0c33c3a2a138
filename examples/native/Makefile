# For Linux. PYTHON is that of an environment with apollia_core, and for relay.pyx Cython and setuptools.
PYTHON ?= python3
config = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("$1") or "")')

# `make SHARED=` links the static library even where there is a shared one.
SHARED ?= $(wildcard $(call config,LIBDIR)/libpython$(call config,LDVERSION).so)
ifneq ($(SHARED),)
LIBPYTHON = $(SHARED) -Wl,-rpath,$(call config,LIBDIR)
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
