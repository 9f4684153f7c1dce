package conn

import "google.golang.org/grpc"

// LargeBytes is the size from which a request or a reply travels apart from the
// small ones. It is one HTTP/2 frame, the unit in which calls take turns.
const LargeBytes = 16 << 10

// ReplySize is a call option that tells how many bytes a read of single keys is expected to bring
// back. 0 means that the size is unknown. Such a read goes on a connection for large replies, but
// is moved off a slow member as early as a small read is.
type ReplySize struct {
	grpc.EmptyCallOption
	Bytes int
}
