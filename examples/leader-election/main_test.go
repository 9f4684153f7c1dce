package main

func Example() {
	main()
	// Output:
	// a leads, after 0 changes of holder
	// b leads, after 1 changes of holder
	// a had stopped, being unable to renew: true
	// a's late write is refused: true
}
