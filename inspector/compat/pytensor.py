"""What we use of PyTensor that is not its public API."""

from inspector.observe.upstream import Private

call = Private("pytensor.compile.executor", "Function.__call__")
rewrite = Private("pytensor.compile.maker", "FunctionMaker.prepare_fgraph")
link = Private("pytensor.compile.maker", "FunctionMaker.create")
core_node = Private("pytensor.tensor.blockwise", "Blockwise._create_dummy_core_node")
check_broadcast = Private("pytensor.tensor.elemwise", "Elemwise._check_runtime_broadcast")
