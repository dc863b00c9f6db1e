from tabtransformer.cli import main

main()
