from mxgen.cli import main

main()
