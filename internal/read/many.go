package read

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/errgroup"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	manyInFlight = 16
	// maxChunkBytes bounds the reply that one request of Many is expected to have.
	maxChunkBytes = 2 << 20
)

// Many reads keys at revision, or at the newest if that is 0, and says at which.
func (g *Getter) Many(ctx context.Context, keys []string, revision int64) (kvs []*mvccpb.KeyValue, at int64, err error) {
	if revision > 0 {
		return g.many(ctx, keys, revision)
	}
	err = conn.Reread(func() error {
		kvs, at, err = g.many(ctx, keys, 0)
		return err
	})
	return kvs, at, err
}

// many reads keys in concurrent requests. If revision is 0, the first request goes alone, and the
// others read at the revision that it returns.
func (g *Getter) many(ctx context.Context, keys []string, revision int64) ([]*mvccpb.KeyValue, int64, error) {
	kvs := make([]*mvccpb.KeyValue, len(keys))
	done := 0
	if revision == 0 {
		done, _ = g.nextChunk(keys)
		var err error
		revision, err = g.readChunk(ctx, keys[:done], 0, kvs)
		if err != nil {
			return nil, 0, err
		}
	}
	requests, running := errgroup.WithContext(ctx)
	requests.SetLimit(manyInFlight)
	for done < len(keys) && running.Err() == nil {
		size, _ := g.nextChunk(keys[done:])
		chunk, into := keys[done:][:size], kvs[done:]
		requests.Go(func() error {
			_, err := g.readChunk(running, chunk, revision, into)
			return err
		})
		done += size
	}
	if err := requests.Wait(); err != nil || done < len(keys) {
		return nil, 0, cmp.Or(err, ctx.Err())
	}
	return kvs, revision, nil
}

// nextChunk returns how many of keys go in one request, and its likely reply's size.
func (g *Getter) nextChunk(keys []string) (n, bytes int) {
	for limit := min(len(keys), g.maxKeys()); n < limit && bytes < maxChunkBytes; n++ {
		bytes += g.sizes.expect(keys[n])
	}
	return n, bytes
}

// readChunk puts what it finds at the start of into, and returns the revision that it read. After
// an error that the number of keys or a single key may have caused, it halves its requests, until
// they succeed or the error can name one key.
func (g *Getter) readChunk(ctx context.Context, keys []string, revision int64, into []*mvccpb.KeyValue) (int64, error) {
	for most := len(keys); len(keys) > 0; {
		size, bytes := g.nextChunk(keys[:min(most, len(keys))])
		lookups := make([]lookup, size)
		for i := range lookups {
			lookups[i] = lookup{key: keys[i], revision: revision}
		}
		var entries []Entry
		err := conn.Bounded.Do(ctx, func() (err error) {
			entries, err = g.read(ctx, lookups, replySize(bytes)...)
			return err
		})
		switch {
		case err == nil:
		case size == 1:
			return 0, fmt.Errorf("%s: %w", fault.Key(keys[0]), err)
		case blamesContent(err):
			most = size / 2
			continue
		default:
			return 0, err
		}
		for i, entry := range entries {
			into[i] = entry.KV
		}
		revision, keys, into = cmp.Or(revision, entries[0].Header.GetRevision()), keys[size:], into[size:]
	}
	return revision, nil
}

// blamesContent reports whether a request with fewer keys might not meet err.
func blamesContent(err error) bool {
	return errors.Is(err, fault.ErrTooLarge) || errors.Is(err, fault.ErrInvalid) || errors.Is(err, fault.ErrPermission)
}
