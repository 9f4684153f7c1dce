package watch

import (
	"cmp"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

// grpc-proxy merges all watches of one range into one watch in etcd, whoever made them, and loses events in
// doing so. It merges a watch with a current one before it has caught up. And when etcd ends one for a
// compaction, all the others fall silent. The proxy merges only ranges that are equal as strings. So behind
// it, each feed changes the end of its range to a private one that no other watch has.

const (
	// lastKeyBytes sizes the run of 0xff bytes in a private end. Only a key that has a longer run in
	// the same place would sort after that end, and so be missed.
	lastKeyBytes = 1024
	// maxCatchUpRevisions is the most that etcd puts in one message.
	maxCatchUpRevisions = 1000
	// firstConfirmTimeout is how long the proxy may take to confirm a watch. It doubles when it runs out.
	firstConfirmTimeout = 2 * time.Second
)

// proxied says how a feed was asked for behind grpc-proxy.
type proxied struct {
	// wider says that the private end makes the range include extra keys. Their events are dropped.
	wider bool
	// exact says that the feed has no private end, because its user may not read those extra keys.
	exact bool
}

// rangeOf returns the keys that r watches.
func rangeOf(r *pb.WatchCreateRequest) Range {
	return Range{Key: cmp.Or(string(r.Key), "\x00"), End: string(r.RangeEnd)}
}

// requestFor returns f's request as it is sent to peer.
func (f *feed) requestFor(peer conn.Peer) *pb.WatchCreateRequest {
	if f.wider = false; peer.TellsProgress() {
		return f.request
	}
	request := proto.CloneOf(f.request)
	request.ProgressNotify = true // etcd's periodic marks are then the only ones
	if r := rangeOf(request); peer.Proxy {
		end := r.exclusiveEnd() // which differs at least from clientv3's watch of one key
		if !f.exact {
			end, f.wider = r.privateEnd()
		}
		request.Key, request.RangeEnd = []byte(r.Key), []byte(end)
	}
	return request
}

// deliver passes a message of events or progress on to f's owner.
func (f *feed) deliver(reply *pb.WatchResponse) {
	events := len(reply.Events)
	if f.wider && events > 0 {
		if reply.Events = rangeOf(f.request).withoutExtraKeys(reply.Events); len(reply.Events) == 0 {
			return
		}
	}
	f.owner.onResponse(reply)
	// A full message means that more of the backlog is to come. The proxy may now merge a feed that has no
	// private end with a current one, which would lose the rest. So the feed starts again.
	if f.exact && events >= maxCatchUpRevisions && f.stream != nil {
		f.fail(fault.Unavailable("the proxy may have merged the watch with another"))
	}
}

// giveUpUnconfirmed deals with a watch that grpc-proxy has not confirmed in time. If etcd refuses a watch,
// the proxy says nothing. So this reads the range, to learn whether the user lacks permission.
func (st *stream) giveUpUnconfirmed(f *feed, r Range) {
	_, err := st.pool.Revision(st.ctx, r)
	p := st.pool
	p.mu.Lock()
	unexplained := st.giveUp(f, err)
	p.mu.Unlock()
	// The proxy has all watches on one stream to etcd, and that stream keeps the token of the first watch.
	// Once that token has expired, no new watch can be made until the old ones are gone. If no stream has an
	// outdated token, the link is probably just slow, so we wait longer next time.
	if unexplained && !p.peers.restartOutdated() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.confirmTimeout = min(2*p.confirmTimeout, conn.NoReplyTimeout)
	}
}

// giveUp fails f, unless it has been confirmed meanwhile. read is the error of the read of its range. It
// reports whether the reason for the proxy's silence is still unknown.
func (st *stream) giveUp(f *feed, read error) bool {
	if len(st.unconfirmed) == 0 || st.unconfirmed[0] != f && st.unconfirmed[0] != nil || st.ctx.Err() != nil {
		return false
	}
	st.seal()
	for _, next := range slices.Clone(st.unsent) {
		next.askAgain()
	}
	if f.stream != st { // it has been dropped
		return false
	} else if errors.Is(read, fault.ErrPermission) {
		st.onRefused(f, refusal(&pb.ResponseHeader{}, fault.Original(read).Error()))
		return false
	}
	f.fail(fault.Unavailable("the proxy did not confirm the watch"))
	return true
}

// pools holds the pool of a Hub and those of its Relays. Its lock is taken before any of theirs.
type pools struct {
	mu  sync.Mutex
	all map[*pool]struct{}
}

func (ps *pools) add(p *pool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.all[p] = struct{}{}
}

func (ps *pools) remove(p *pool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	delete(ps.all, p)
}

// restartOutdated fails each stream to a proxy that has an outdated token, and reports whether there was one.
func (ps *pools) restartOutdated() (found bool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for p := range ps.all {
		p.mu.Lock()
		for st := range p.streams {
			if st.grpcStream != nil && st.grpcStream.Peer().Proxy && st.grpcStream.TokenOutdated() {
				found = true
				st.fail(fault.Unavailable("the proxy needs a new token"))
			}
		}
		p.mu.Unlock()
	}
	return found
}

// privateEnd returns a range end for r with a random suffix, so that no other watch has the same.
// It lies just below r's real end, so that it needs no more permission. A single key leaves no room
// for that, and gets a range with a few more keys, which wider reports.
func (r Range) privateEnd() (end string, wider bool) {
	last := strings.Repeat("\xff", lastKeyBytes+len(r.Key)) + rand.Text()
	switch n := len(r.End) - 1; {
	case r.End == "\x00":
		return last, false
	case n >= 0 && r.End[n] > 0:
		return r.End[:n] + string([]byte{r.End[n] - 1}) + last, false
	default:
		return r.exclusiveEnd() + "\x00" + rand.Text(), true
	}
}

// exclusiveEnd spells a single key as a range.
func (r Range) exclusiveEnd() string {
	if r.End == "" {
		return r.Key + "\x00"
	}
	return r.End
}

// withoutExtraKeys drops the events that only a wider range has brought.
func (r Range) withoutExtraKeys(events []*mvccpb.Event) []*mvccpb.Event {
	end := r.exclusiveEnd()
	return slices.DeleteFunc(events, func(e *mvccpb.Event) bool { return string(e.Kv.GetKey()) >= end })
}
