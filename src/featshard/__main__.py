from featshard.cli import main

main()
