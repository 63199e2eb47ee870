from envloom._cli.app import main

main()
