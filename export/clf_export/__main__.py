from clf_export.cli import main

main()
