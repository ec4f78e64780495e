"""What we use of JAX that is not its public API."""

from inspector.observe.upstream import Private

cache_size = Private("jaxlib._jax", "PjitFunction._cache_size")
#: JAX has moved the code that explains a cache miss, and its logger with it.
MISS_LOGGERS = ("jax._src.pjit", "jax._src.interpreters.partial_eval")
