package batch

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/modrev-kv/modrev/internal/fault"
)

const (
	// screenLasts is how long the screen stays active after the last refusal.
	screenLasts = 10 * time.Second
	maxScreened = 1 << 15 // names and directories; beyond that, the screen starts afresh
)

// screen keeps the requests that etcd would refuse out of batches. One forbidden key or dead lease
// fails a whole transaction, so a caller who kept sending those would make everyone send twice. For
// a while after a batch has been refused, a request joins one only if etcd has accepted every key
// and lease that it names in a request sent alone. Permissions are mostly given by prefix, so a key
// also passes if etcd has accepted another of its directory, and has refused none there.
type screen struct {
	until    time.Time
	accepted map[string]bool // by name and by directory
}

func (s *screen) active(now time.Time) bool {
	if s.accepted != nil && now.After(s.until) {
		s.accepted = nil
	}
	return s.accepted != nil
}

// directory returns the entry in accepted for name's directory, which is name up to its last slash.
// The zero byte keeps it apart from a key that ends in a slash.
func directory(name string) string { return name[:strings.LastIndexByte(name, '/')+1] + "\x00" }

func (s *screen) passes(names []string) bool {
	for _, name := range names {
		if accepted, known := s.accepted[name]; !accepted && (known || !s.accepted[directory(name)]) {
			return false
		}
	}
	return true
}

// note takes the result of a request that was sent alone.
func (s *screen) note(names []string, err error, now time.Time) {
	failure, _ := errors.AsType[*fault.Error](err)
	refused := failure != nil && failure.NotApplied && !failure.Transient && !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded)
	if err != nil && !refused {
		return
	}
	if !s.active(now) || len(s.accepted) > maxScreened {
		s.accepted, s.until = map[string]bool{}, now.Add(screenLasts)
	}
	if refused {
		s.until = now.Add(screenLasts)
	}
	for _, name := range names {
		if refused && strings.HasPrefix(name, leaseMark) != errors.Is(err, fault.ErrLeaseNotFound) {
			continue // a missing lease says nothing of the keys, nor another error of the leases
		}
		if accepted, known := s.accepted[directory(name)]; !known || accepted {
			s.accepted[directory(name)] = !refused
		}
		s.accepted[name] = !refused
	}
}

const leaseMark = "\x00lease "

// LeaseName returns the name of a lease for Touches. It is in a directory of its own.
func LeaseName(id int64) string { return leaseMark + strconv.FormatInt(id, 16) + "/" }
