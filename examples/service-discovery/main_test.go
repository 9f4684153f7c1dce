package main

func Example() {
	main()
	// Output:
	// at the start: [10.0.0.1:80 10.0.0.2:80]
	// after b has crashed: [10.0.0.1:80]
	// while etcd is down: [10.0.0.1:80]
	// after the outage: [10.0.0.1:80]
	// after a has shut down: []
}
