package conn

import "google.golang.org/grpc"

// LargeBytes is the size from which a request or a reply travels apart from the
// small ones. It is one HTTP/2 frame, the unit in which calls take turns.
const LargeBytes = 16 << 10

// LargeReply marks a read of single keys that is expected to bring back large
// values. A connection that does not know the option ignores it.
var LargeReply grpc.CallOption = largeReply{}

type largeReply struct{ grpc.EmptyCallOption }

// IsLargeReply reports whether opt is LargeReply.
func IsLargeReply(opt grpc.CallOption) bool {
	_, ok := opt.(largeReply)
	return ok
}
