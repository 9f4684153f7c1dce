package leasing

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPooledLeaseIsNeverTooShortOrTooLong(t *testing.T) {
	random, now, p := rand.New(rand.NewPCG(6, 6)), time.Now(), &Pool{}
	for range 20_000 {
		now = now.Add(time.Duration(random.Int64N(int64(20 * time.Millisecond))))
		ttl := time.Millisecond + time.Duration(random.Int64N(int64(time.Second)<<random.IntN(20)))
		l, _ := p.reserve("", ttl, now, time.Time{})
		require.GreaterOrEqual(t, l.asked.Add(l.ttl).Sub(now), ttl)
		require.Less(t, l.ttl-ttl, min(max(ttl/20, time.Second), time.Minute)+time.Second)
		require.LessOrEqual(t, len(p.open), maxOpenLeases)
	}
}

func TestFiftyThousandKeysWithTwoTTLsTakeFiftyLeases(t *testing.T) {
	now, p, granted := time.Now(), &Pool{}, 0
	for i := range 50_000 {
		now = now.Add(100 * time.Microsecond)
		l, isNew := p.reserve("", []time.Duration{time.Minute, time.Hour}[i%2], now, time.Time{})
		require.LessOrEqual(t, l.keys, maxKeysPerLease)
		if isNew {
			granted++
		}
	}
	assert.Equal(t, 50, granted)
}
