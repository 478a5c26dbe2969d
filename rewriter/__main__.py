from onnx_qmoe.cli.main import main

main()
