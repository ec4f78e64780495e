"""What we use of PyTensor that is not its public API."""

from inspector.observe.upstream import Private

_IN_VERSION_2 = "pytensor.compile.function.types"
function_class = Private("pytensor.compile.executor", "Function", formerly=_IN_VERSION_2)
call = Private("pytensor.compile.executor", "Function.__call__", formerly=_IN_VERSION_2)
rewrite = Private("pytensor.compile.maker", "FunctionMaker.prepare_fgraph", formerly=_IN_VERSION_2)
link = Private("pytensor.compile.maker", "FunctionMaker.create", formerly=_IN_VERSION_2)
core_node = Private("pytensor.tensor.blockwise", "Blockwise._create_dummy_core_node")
check_broadcast = Private("pytensor.tensor.elemwise", "Elemwise._check_runtime_broadcast")
check_batch_broadcast = Private("pytensor.tensor.blockwise", "Blockwise._check_runtime_broadcast")
