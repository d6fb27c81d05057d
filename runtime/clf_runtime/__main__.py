from clf_runtime.cli import main

main()
