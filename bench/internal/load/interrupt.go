package load

import (
	"context"
	"time"
)

// grace is how long an interrupted run waits for the answers to its calls.
const grace = 3 * time.Second

// withGrace returns a context for calls that ends only grace after ctx does.
// Cancelling a write does not stop etcd from applying it, perhaps after the
// cleanup. Only its answer shows that it is over.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	calls, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(grace, cancel) })
	return calls, func() {
		stop()
		cancel()
	}
}
