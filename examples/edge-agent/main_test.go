package main

func Example() {
	main()
	// Output:
	// online, at revision 2: /registry/pods/edge-1/camera {"image":"camera:1"}
	// restarted offline, at revision 2: /registry/pods/edge-1/camera {"image":"camera:1"}
	// back online, at revision 3: /registry/pods/edge-1/camera {"image":"camera:2"}
}
