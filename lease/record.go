package lease

import (
	"encoding/json"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/modrev-kv/modrev/internal/fault"
)

// A named lease is stored in two keys. The record key stays when the lease is free, and is rewritten at
// each renewal. The tenure key exists only while the lease is held, because it is attached to an etcd
// lease. It is written once for each tenure, so its mod revision identifies the tenure and can guard
// writes.
const (
	recordSuffix = "/record"
	tenureSuffix = "/tenure"

	recordVersion = 1
	microTime     = "2006-01-02T15:04:05.000000Z07:00"
)

// record is the value of both keys. The names are those of Kubernetes' LeaseSpec.
type record struct {
	Version     int    `json:"version"`
	Holder      string `json:"holderIdentity"`
	Seconds     int64  `json:"leaseDurationSeconds"`
	AcquireTime string `json:"acquireTime"`
	RenewTime   string `json:"renewTime"`
	Transitions int64  `json:"leaseTransitions"`
}

// now returns the time as a record can hold it.
func now() time.Time { return time.Now().UTC().Truncate(time.Microsecond) }

func encodeRecord(l Lease) []byte {
	value, _ := json.Marshal(record{ // these types always encode
		Version: recordVersion, Holder: l.Holder, Seconds: int64(l.Duration / time.Second),
		AcquireTime: l.AcquireTime.Format(microTime), RenewTime: l.RenewTime.Format(microTime), Transitions: l.Transitions,
	})
	return value
}

func decodeRecord(kv *mvccpb.KeyValue) (Lease, error) {
	var r record
	err := json.Unmarshal(kv.Value, &r)
	if r.Version > recordVersion {
		return Lease{}, fault.Invalid("%s holds a lease record of version %d, from a newer release", fault.Key(string(kv.Key)), r.Version)
	}
	acquired, acquiredErr := time.Parse(time.RFC3339, r.AcquireTime)
	renewed, renewedErr := time.Parse(time.RFC3339, r.RenewTime)
	if err != nil || acquiredErr != nil || renewedErr != nil || r.Version != recordVersion || r.Seconds <= 0 {
		return Lease{}, fault.Invalid("%s does not hold a lease record", fault.Key(string(kv.Key)))
	}
	return Lease{
		Holder: r.Holder, Duration: time.Duration(r.Seconds) * time.Second,
		AcquireTime: acquired, RenewTime: renewed, Transitions: r.Transitions,
	}, nil
}

// state is a name's two keys at one revision. Either may be nil.
type state struct {
	name           string
	record, tenure *mvccpb.KeyValue
	revision       int64
}

func (s state) exists() bool { return s.record != nil || s.tenure != nil }

func (s state) etcdLease() clientv3.LeaseID { return clientv3.LeaseID(s.tenure.GetLease()) }

// standing reports whether l's tenure is still the current one.
func (s state) standing(l Lease) bool {
	return s.tenure != nil && s.tenure.ModRevision == l.Fence && string(s.tenure.Key) == l.Key
}

// recorded returns what was last written, even if that tenure has ended.
func (s state) recorded() (Lease, error) {
	switch {
	case s.record != nil:
		return decodeRecord(s.record)
	case s.tenure != nil:
		return decodeRecord(s.tenure)
	default:
		return Lease{}, ErrNotFound
	}
}

func (s state) lease() (Lease, error) {
	l, err := s.recorded()
	if err != nil {
		return Lease{}, err
	}
	l.Name = s.name
	if s.tenure == nil {
		l.Holder = ""
	} else {
		l.Key, l.Fence = string(s.tenure.Key), s.tenure.ModRevision
	}
	return l, nil
}
