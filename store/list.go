package store

import (
	"context"
	"errors"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/modrev-kv/modrev/internal/fault"
	"github.com/modrev-kv/modrev/internal/read"
	"github.com/modrev-kv/modrev/internal/rpc"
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
	var page read.Page
	query, err := opts.query(prefix)
	if err == nil {
		page, err = s.scanner.Page(ctx, query, opts.Limit)
	}
	call.End(ctx, err)
	return opts.respond(prefix, page, err)
}

// Pages yields every page under prefix, all at one revision, and at least one.
// An error is the last item. With no Limit, pages grow to about 2 MiB. Whatever
// the Limit, once the loop has taken 2 MiB the list is read up to 16 MiB ahead of it.
func (s *Store) Pages(ctx context.Context, prefix string, opts ListOptions) iter.Seq2[ListResponse, error] {
	return func(yield func(ListResponse, error) bool) {
		call := s.metrics.Begin("list")
		query, err := opts.query(prefix)
		if err != nil {
			call.End(ctx, err)
			yield(opts.respond(prefix, read.Page{}, err))
			return
		}
		pages := s.scanner.Pieces(ctx, query)
		if opts.Limit > 0 {
			pages = s.scanner.Pages(ctx, query, opts.Limit)
		}
		opts := opts
		for page, err := range pages {
			call.End(ctx, err)
			response, err := opts.respond(prefix, page, err)
			opts.Continue = response.Continue // for the error of a later page
			if !yield(response, err) {
				return
			}
			call = s.metrics.Begin("list")
		}
	}
}

func (o ListOptions) query(prefix string) (read.Query, error) {
	q := read.Query{Revision: o.Revision, KeysOnly: o.KeysOnly}
	q.Start, q.End = rpc.PrefixRange(prefix)
	switch {
	case o.Limit < 0:
		return q, fault.Invalid("negative limit %d", o.Limit)
	case o.Continue == "":
		return q, fault.CheckRevision(o.Revision)
	case o.Revision != 0:
		return q, fault.Invalid("both Revision and Continue are set; a token pins its own revision")
	}
	position, err := read.DecodeToken(prefix, o.Continue)
	q.Start, q.Revision = position.Start, position.Revision
	return q, err
}

// respond turns the outcome of reading with o into the caller's terms.
func (o ListOptions) respond(prefix string, page read.Page, err error) (ListResponse, error) {
	if o.Continue != "" && errors.Is(err, ErrCompacted) {
		position, _ := read.DecodeToken(prefix, o.Continue) // it has been read before
		err = &ExpiredTokenError{Resume: read.EncodeToken(prefix, read.Position{Start: position.Start}), cause: err}
	}
	if err != nil {
		return ListResponse{}, annotate("list", prefix, err)
	}
	response := ListResponse{Kvs: page.Kvs, Count: page.Count, Revision: page.Revision}
	if page.More() {
		response.Continue = read.EncodeToken(prefix, read.Position{Start: page.Next(), Revision: page.Revision})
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
	var count int64
	err := fault.CheckRevision(opts.Revision)
	if err == nil {
		count, err = s.scanner.Count(ctx, prefix, opts.Revision)
	}
	call.End(ctx, err)
	return count, annotate("count", prefix, err)
}
