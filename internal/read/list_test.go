package read

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/modrev-kv/modrev/internal/conn"
	"github.com/modrev-kv/modrev/internal/testkit/model"
)

// sorted answers ranges from a list of keys, and notes what that would cost etcd.
type sorted struct {
	keys                           []string
	counted, returned, lookedAhead int
}

// skewed has nine keys in ten in one namespace, between tiny ones.
func skewed(n int) *sorted {
	s := &sorted{}
	for i := range n {
		if i%10 == 0 {
			s.keys = append(s.keys, fmt.Sprintf("/%c%d/pod", 'a'+i/10%26, i))
		} else {
			s.keys = append(s.keys, fmt.Sprint("/m/pod", i))
		}
	}
	slices.Sort(s.keys)
	return s
}

func (s *sorted) scanner() *Scanner {
	return NewScanner(pb.NewKVClient(model.Conn(func(_ context.Context, request proto.Message) (proto.Message, error) {
		r := request.(*pb.RangeRequest)
		from, _ := slices.BinarySearch(s.keys, string(r.Key))
		to, _ := slices.BinarySearch(s.keys, string(r.RangeEnd))
		reply := &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: cmp.Or(r.Revision, 7)}, Count: int64(to - from)}
		for _, key := range s.keys[from:][:min(reply.Count, r.Limit)] {
			reply.Kvs = append(reply.Kvs, &mvccpb.KeyValue{Key: []byte(key)})
		}
		s.counted += to - from
		s.returned += len(reply.Kvs)
		if r.KeysOnly {
			s.lookedAhead += len(reply.Kvs)
		}
		return reply, nil
	})), &conn.History{}, 0)
}

var everything = Query{Start: "/", End: "0"}

// check returns what follows page, which must be the first limit of want.
func check(t *testing.T, page Page, want []string, limit int64) []string {
	t.Helper()
	require.EqualValues(t, len(want), page.Count)
	require.Len(t, page.Kvs, min(len(want), int(limit)))
	require.True(t, slices.EqualFunc(page.Kvs, want[:len(page.Kvs)], func(kv *mvccpb.KeyValue, key string) bool { return string(kv.Key) == key }))
	return want[len(page.Kvs):]
}

func TestPagingSkewedKeysIsExactAndLinear(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	for _, limit := range []int64{7, 100, 1 + random.Int64N(1000), 20_000} {
		s := skewed(20_000)
		scanner := s.scanner()
		for q, want := everything, s.keys; len(want) > 0; {
			page, err := scanner.Page(t.Context(), q, limit)
			require.NoError(t, err)
			want, q = check(t, page, want, limit), q.after(page)
		}
		assert.Less(t, s.counted, 25*len(s.keys), "limit %d", limit)

		want := s.keys
		for page, err := range s.scanner().Pages(t.Context(), everything, limit) {
			require.NoError(t, err)
			want = check(t, page, want, limit)
			clear(page.Kvs) // they are the caller's
		}
		assert.Empty(t, want)
	}
}

func TestLookAheadIsInProportionToWhatWasRead(t *testing.T) {
	const limit, pages = 20, 10
	for _, lists := range []int{100, 2 * maxStretches} {
		s := skewed(50_000)
		scanner, queries := s.scanner(), slices.Repeat([]Query{everything}, lists)
		for n := range pages {
			for i, q := range queries {
				q.Revision = int64(1 + i)
				page, err := scanner.Page(t.Context(), q, limit)
				require.NoError(t, err)
				check(t, page, s.keys[n*limit:], limit)
				queries[i] = q.after(page)
			}
		}
		assert.LessOrEqual(t, s.lookedAhead, lists*pages*limit)
		if lists < maxStretches {
			assert.Less(t, s.counted, lists*pages*len(s.keys)/2, "and it pays")
		}
	}
}

func TestShortLoopOverPagesReadsLittle(t *testing.T) {
	s, taken := skewed(50_000), 0
	for page, err := range s.scanner().Pages(t.Context(), everything, 20) {
		require.NoError(t, err)
		if taken += len(page.Kvs); taken == 200 {
			break
		}
	}
	assert.LessOrEqual(t, s.returned, 2*taken)
}
