from clf_train.cli import main

main()
