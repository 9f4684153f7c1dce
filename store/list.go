package store

import (
	"context"
	"errors"
	"iter"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/op"
	"github.com/modrev-kv/modrev/internal/scan"
	"github.com/modrev-kv/modrev/internal/token"
)

// ListOptions are the options of List and Pages.
type ListOptions struct {
	Revision int64  // 0: the newest. Excludes Continue, which pins its own
	Limit    int64  // keys on a page. 0: List returns all, and Pages chooses
	Continue string // from the page before; at most 4 MiB
	KeysOnly bool   // leaves Value and Lease unset
}

// ListResponse is one page of a list.
type ListResponse struct {
	// Kvs is in key order. Entries share memory in blocks, without overlapping,
	// so copy the few that you keep for long.
	Kvs      []*mvccpb.KeyValue
	Count    int64 // keys from this page's first to the end of the prefix
	Revision int64 // that was read
	// Continue is an opaque token for the next page, at the same revision and
	// from any process. It is empty on the last page.
	Continue string
}

// CountOptions are the options of Count.
type CountOptions struct {
	Revision int64 // 0: the newest
}

// List returns one page of the keys under prefix. If the revision of
// opts.Continue has been compacted, the error is an *ExpiredTokenError.
func (s *Store) List(ctx context.Context, prefix string, opts ListOptions) (ListResponse, error) {
	call := s.metrics.Begin("list")
	var page scan.Page
	query, err := opts.query(prefix)
	if err == nil {
		page, err = s.scanner.Page(ctx, query, opts.Limit)
	}
	call.End(ctx, err)
	return opts.respond(prefix, page, err)
}

// Pages yields every page under prefix, all at one revision, and at least one.
// An error is the last item. With no Limit, pages grow to about 2 MiB.
func (s *Store) Pages(ctx context.Context, prefix string, opts ListOptions) iter.Seq2[ListResponse, error] {
	return func(yield func(ListResponse, error) bool) {
		opts := opts
		// emit moves opts past a page, and reports whether another is wanted.
		emit := func(page ListResponse, err error) bool {
			opts.Revision, opts.Continue = 0, page.Continue
			return yield(page, err) && opts.Continue != ""
		}
		query, err := opts.query(prefix)
		if err != nil || opts.Limit > 0 {
			for more := true; more; {
				more = emit(s.List(ctx, prefix, opts))
			}
			return
		}
		call := s.metrics.Begin("list")
		for page, err := range s.scanner.Pieces(ctx, query) {
			call.End(ctx, err)
			if !emit(opts.respond(prefix, page, err)) {
				return
			}
			call = s.metrics.Begin("list")
		}
	}
}

func (o ListOptions) query(prefix string) (scan.Query, error) {
	q := scan.Query{Revision: o.Revision, KeysOnly: o.KeysOnly}
	q.Start, q.End = op.PrefixRange(prefix)
	switch {
	case o.Limit < 0:
		return q, fault.Invalid("negative limit %d", o.Limit)
	case o.Continue == "":
		return q, checkRevision(o.Revision)
	case o.Revision != 0:
		return q, fault.Invalid("both Revision and Continue are set; a token pins its own revision")
	}
	position, err := token.Decode(prefix, o.Continue)
	q.Start, q.Revision = position.Start, position.Revision
	return q, err
}

// respond turns the outcome of reading with o into the caller's terms.
func (o ListOptions) respond(prefix string, page scan.Page, err error) (ListResponse, error) {
	if o.Continue != "" && errors.Is(err, ErrCompacted) {
		position, _ := token.Decode(prefix, o.Continue) // it has been read before
		err = &ExpiredTokenError{Resume: token.Encode(prefix, token.Position{Start: position.Start}), cause: err}
	}
	if err != nil {
		return ListResponse{}, annotate("list", prefix, err)
	}
	response := ListResponse{Kvs: page.Kvs, Count: page.Count, Revision: page.Revision}
	if page.More() {
		response.Continue = token.Encode(prefix, token.Position{Start: page.Next(), Revision: page.Revision})
	}
	if o.KeysOnly {
		for _, kv := range page.Kvs {
			kv.Lease = 0 // as etcd 3.7 has it; older ones set it
		}
	}
	return response, nil
}

// Count returns the number of keys under prefix.
func (s *Store) Count(ctx context.Context, prefix string, opts CountOptions) (int64, error) {
	call := s.metrics.Begin("count")
	var reply *pb.RangeResponse
	err := checkRevision(opts.Revision)
	if err == nil {
		start, end := op.PrefixRange(prefix)
		reply, err = s.kv.Range(ctx, &pb.RangeRequest{Key: []byte(start), RangeEnd: []byte(end), Revision: opts.Revision, CountOnly: true})
	}
	call.End(ctx, err)
	return reply.GetCount(), annotate("count", prefix, err)
}
