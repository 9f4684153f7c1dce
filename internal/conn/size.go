package conn

import "google.golang.org/grpc"

// LargeBytes is the size from which a request or a reply travels apart from the
// small ones. It is one HTTP/2 frame, the unit in which calls take turns.
const LargeBytes = 16 << 10

// ReplySize is a call option that tells how many bytes a read of single keys is expected
// to bring back. With 0, which is for no idea, the read is routed as a large one, and
// moved from a silent member as soon as a small one.
type ReplySize struct {
	grpc.EmptyCallOption
	Bytes int
}
