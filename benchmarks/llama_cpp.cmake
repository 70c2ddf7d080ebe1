# Included in the build of llama-cpp-python, which forces on a large library that its bindings never load.
set(LLAMA_BUILD_COMMON OFF)
