package core

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	errRefused  = errors.New("connection refused")
	errNoLeader = errors.New("no leader")
)

func TestSilentMemberLosesItsCallsCheapestFirst(t *testing.T) {
	w := settled(3)
	n := w.nodes[0]
	require.Equal(t, n.Member, w.route.Leader)
	main, bulk, streams := n.links[0], w.dial(n, Bulk), w.dial(n, Streams)
	get, write := w.call(main, SmallRead, 0), w.call(main, Write, 0)
	hurried, list, watch := w.call(bulk, LargeRead, 2*time.Second), w.call(bulk, LargeRead, 0), w.call(streams, Stream, 0)
	status := w.call(main, Local, 0)
	status.Cheap = true
	n.frozen = true

	assert.Less(t, w.until(time.Minute, get.ended), 700*ms)
	assert.True(t, status.ended())
	assert.Equal(t, "m2m3", w.usable())
	assert.False(t, hurried.ended())
	assert.Less(t, w.until(time.Minute, hurried.ended), 800*ms)
	assert.False(t, write.ended() || list.ended() || watch.ended())
	assert.Less(t, w.until(time.Minute, func() bool { return write.ended() && list.ended() && watch.ended() }), 1500*ms)

	n.frozen = false
	w.busy()
	assert.Less(t, w.until(time.Minute, w.routesTo("m1m2m3")), 500*ms)
	assert.Equal(t, []string{"etcd member set aside", "etcd member readmitted"}, w.logs)
}

func TestStallOfAllMembersAbandonsNothing(t *testing.T) {
	for _, stall := range []time.Duration{3 * time.Second, 20 * time.Second} {
		w := settled(3)
		write := w.call(w.nodes[0].links[0], Write, 0)
		for range 3 {
			// The leader stalls first and recovers last.
			w.nodes[0].frozen = true
			w.call(w.nodes[0].links[0], Write, 0)
			w.run(300 * ms)
			w.freezeAll(true)
			w.run(stall)
			assert.NotEmpty(t, w.usable())
			assert.NotEmpty(t, w.nodes[1].Problem(), "it is reported all the same")
			w.nodes[1].frozen, w.nodes[2].frozen = false, false
			w.run(500 * ms)
			w.freezeAll(false)
			w.run(time.Second)
		}
		assert.Empty(t, write.abandoned)
		assert.Len(t, w.nodes[0].links, 1, "the spares are closed")
	}
}

func TestPauseOfThisProcessIsNobodysSilence(t *testing.T) {
	for _, pause := range []time.Duration{3 * time.Second, time.Minute} {
		w := settled(3)
		main := w.nodes[0].links[0]
		write := w.call(main, Write, 0)
		w.nodes[0].frozen = true
		w.until(time.Second, func() bool { return main.probeOpen })
		w.now = w.now.Add(pause)
		w.run(150 * ms)
		w.nodes[0].frozen = false
		w.run(time.Second)
		assert.Empty(t, write.abandoned)
		assert.Empty(t, w.logs)
	}
}

func TestBytesAreLife(t *testing.T) {
	for name, tc := range map[string]struct {
		use     Use
		traffic Activity
		lives   bool
	}{
		"a download":                     {Bulk, Activity{Streaming: true}, true},
		"a download that was unexpected": {Main, Activity{Streaming: true}, true},
		"an upload":                      {Bulk, Activity{Received: true}, true},
		"an upload before Bulk is up":    {Main, Activity{Received: true, Uploading: 1 << 20}, true},
		"a stalled member's progress":    {Streams, Activity{Received: true}, false},
		"other calls' answers":           {Main, Activity{Answered: true}, true},
		"acknowledgements of a stall":    {Main, Activity{Received: true}, false},
	} {
		w := settled(3)
		l := w.nodes[0].links[0]
		if tc.use != Main {
			l = w.dial(w.nodes[0], tc.use)
		}
		l.blackHoled, l.traffic = true, tc.traffic // the probe is behind the transfer
		read, write := w.call(l, SmallRead, 5*time.Second), w.call(l, Write, 0)
		w.run(2 * time.Minute)
		assert.Equal(t, tc.lives, !read.ended(), name)
		assert.Equal(t, tc.lives, !write.ended(), name)
	}
}

func TestTransferExcusesTheConnectionThatItStarves(t *testing.T) {
	w := settled(3)
	main, bulk := w.nodes[0].links[0], w.dial(w.nodes[0], Bulk)
	main.blackHoled, bulk.traffic = true, Activity{Streaming: true}
	write := w.call(main, Write, 0)
	w.run(4 * time.Second)
	assert.False(t, write.ended())
	assert.Equal(t, "m2m3", w.usable())
	assert.Less(t, w.until(time.Minute, write.ended), 5*time.Second, "but not for ever")
}

func TestMuchSlowerLeaderIsAvoidedWithHysteresis(t *testing.T) {
	w := settled(3)
	w.busy()
	w.nodes[0].latency = 5 * ms
	w.run(5 * time.Second)
	require.NotNil(t, w.route.Leader, "a little slower is no reason")

	w.nodes[0].latency = 300 * ms
	w.call(w.nodes[0].links[0], Write, time.Hour)
	assert.Less(t, w.until(time.Minute, func() bool { return w.route.Leader == nil }), time.Second)
	w.run(5 * time.Second)
	assert.Greater(t, Cost(w.route.Usable[0].Latency, 0), Cost(w.route.Usable[1].Latency, 32))
	w.nodes[0].latency = ms
	assert.InDelta(t, 3, w.until(time.Minute, func() bool { return w.route.Leader != nil }).Seconds(), 0.5)
}

func TestEquallyFarMembersAreAllWell(t *testing.T) {
	w := newWorld(3)
	for _, n := range w.nodes {
		n.latency = 700 * ms
	}
	w.run(2 * time.Second)
	get := w.call(w.nodes[0].links[0], SmallRead, time.Hour)
	w.run(time.Minute)
	assert.False(t, get.ended())
	assert.NotNil(t, w.route.Leader)
	assert.Empty(t, w.logs)
}

func TestElectionTakesBackOnlyEarlierWrites(t *testing.T) {
	w := settled(3)
	old, follower := w.nodes[0].links[0], w.nodes[1].links[0]
	w.nodes[0].frozen, w.electing = true, true
	get, direct, forwarded := w.call(old, SmallRead, 0), w.call(old, Write, 0), w.call(follower, Write, 0)
	w.nodes[2].latency = 300 * ms // as behind a transfer on a thin link
	quick, thin := w.dial(w.nodes[1], Bulk), w.dial(w.nodes[2], Bulk)
	quick.traffic.Uploading, thin.traffic = 1<<20, Activity{Uploading: 1 << 20, Received: true}
	large, upload := w.call(quick, Write, 0), w.call(thin, Write, 0)
	w.run(1500 * ms)
	require.False(t, get.ended() || direct.ended() || forwarded.ended())

	w.electing, w.leader, w.term = false, 2, 3
	assert.Less(t, w.until(time.Minute, get.ended), 50*ms)
	assert.Equal(t, w.nodes[1].Member, w.route.Leader)
	later := w.call(follower, Write, 0)
	assert.False(t, direct.ended(), "the new leader may yet commit it")
	assert.Less(t, w.until(time.Minute, func() bool { return direct.ended() && forwarded.ended() && large.ended() }), 500*ms)
	w.run(5 * time.Second)
	assert.False(t, later.ended() || upload.ended())
}

func TestLoneCallOnAFrozenLeaderMovesAsSoonAsALongElectionEnds(t *testing.T) {
	w := settled(3)
	w.nodes[0].frozen = true
	for _, n := range w.nodes[1:] {
		n.failure, n.leaderless = errNoLeader, true
	}
	get := w.call(w.nodes[0].links[0], SmallRead, 0)
	w.run(2 * time.Second)
	require.False(t, get.ended())

	w.leader, w.term = 2, 4
	for _, n := range w.nodes[1:] {
		n.failure, n.leaderless = nil, false
	}
	assert.Less(t, w.until(time.Minute, get.ended), time.Second)
}

func TestMemberWithoutALeader(t *testing.T) {
	w := settled(3)
	n := w.nodes[1]
	watch, snapshot := w.call(w.dial(n, Streams), Stream, 0), w.call(w.dial(n, Scans), Local, 0)
	n.failure, n.leaderless = errNoLeader, true
	w.notice()
	assert.Less(t, w.until(time.Minute, watch.ended), 1500*ms)
	w.run(time.Minute)
	assert.False(t, snapshot.ended())
	assert.Equal(t, "m1m3", w.usable())

	w.nodes[0].failure, w.nodes[2].failure = errRefused, errRefused
	w.notice()
	w.run(2 * time.Second)
	assert.Equal(t, "m1: connection refused; m2: no leader; m3: connection refused", w.route.Problem)
	assert.Len(t, w.route.Leaderless, 1)
	assert.Positive(t, w.nodes[0].lookups)
}

func TestSlowConnectIsWaitedFor(t *testing.T) {
	w := newWorld(1)
	first := w.nodes[0].links[0]
	w.nodes[0].latency = 8 * time.Second
	assert.Less(t, w.until(time.Minute, w.routesTo("m1")), 8200*ms)
	assert.Equal(t, Main, first.Use())
}

func TestLoadBalancerIsRedialledPastASickMember(t *testing.T) {
	w := settled(1)
	n := w.nodes[0]
	old := n.links[0]
	old.blackHoled = true
	write := w.call(old, Write, 0)
	assert.Less(t, w.until(time.Minute, write.ended), 8*time.Second)
	w.run(time.Second)
	require.Len(t, n.links, 1)
	assert.NotSame(t, old, n.links[0])
	assert.Empty(t, n.Problem())

	streams := w.dial(n, Streams)
	watch := w.call(streams, Stream, 0)
	w.run(time.Second)
	streams.blackHoled = true
	w.core.Awaits(streams.Conn, w.now, w.now.Add(Tick))
	assert.Less(t, w.until(time.Minute, watch.ended), 9*time.Second)
	assert.Empty(t, n.Problem())
}

func TestCallWithoutADeadlineGivesUpOnADeadCluster(t *testing.T) {
	w := settled(1)
	w.freezeAll(true)
	main := w.nodes[0].links[0]
	open, bounded := w.call(main, Write, 0), w.call(main, Write, time.Hour)
	assert.InDelta(t, 30, w.until(time.Minute, open.ended).Seconds(), 0.5)
	w.run(5 * time.Minute)
	assert.False(t, bounded.ended())
	assert.LessOrEqual(t, len(w.nodes[0].links), 6)
}

func TestQuickStrangerIsOutvoted(t *testing.T) {
	w := newWorld(3)
	w.nodes[0].latency, w.nodes[1].latency, w.nodes[2].cluster = 300*ms, 300*ms, 0xc2
	w.until(time.Minute, func() bool { return w.usable() != "" })
	w.run(3 * time.Second)
	assert.Equal(t, "m1m2", w.usable())
	assert.NotContains(t, w.logs, "etcd cluster replaced")
	assert.Contains(t, w.nodes[2].Problem(), "cluster c2")

	w.nodes[0].failure, w.nodes[1].failure = errRefused, errRefused
	w.notice()
	assert.InDelta(t, 20, w.until(time.Minute, w.routesTo("m3")).Seconds(), 1.5, "a short outage does not hand it the calls")
}

func TestStrangerThatFirstAnswersInAnOutageMustWait(t *testing.T) {
	w := newWorld(3)
	w.nodes[2].cluster, w.nodes[2].frozen = 0xc2, true
	w.run(3 * time.Second)
	w.nodes[0].failure, w.nodes[1].failure, w.nodes[2].frozen = errRefused, errRefused, false
	w.notice()
	assert.Greater(t, w.until(time.Minute, w.routesTo("m3")), 19*time.Second)
}

func TestHangingEndpointDelaysTheVoteBriefly(t *testing.T) {
	w := newWorld(2)
	w.nodes[0].frozen = true
	assert.Less(t, w.until(time.Minute, w.routesTo("m2")), 2500*ms)
}

func TestRestoredClusterIsFollowed(t *testing.T) {
	for _, lose := range []func(*node){func(n *node) { n.failure = errRefused }, func(n *node) { n.frozen = true }} {
		w := settled(3)
		for _, n := range w.nodes {
			lose(n)
		}
		w.notice()
		w.run(2 * time.Second)
		restored := w.nodes[2]
		restored.failure, restored.frozen, restored.cluster, w.leader, w.term = nil, false, 0xc2, 3, 1
		assert.Less(t, w.until(time.Minute, func() bool { w.core.Wanted(w.now); return w.route.Leader == restored.Member }), 3500*ms)
		assert.Equal(t, 1, w.histories)
		assert.Equal(t, "m3", w.usable())
	}
}

func TestRestoreIsFollowedAtDiscoveredMembersOnceTheConfiguredOneIsGone(t *testing.T) {
	w := newWorld(1)
	w.add(false)
	w.add(false)
	w.run(time.Second)
	for _, n := range w.nodes {
		n.failure = errRefused
	}
	w.notice()
	w.run(2 * time.Second)
	for _, n := range w.nodes[1:] {
		n.failure, n.cluster = nil, 0xc2
	}
	w.until(time.Minute, func() bool { w.core.Wanted(w.now); return w.usable() == "m2m3" })
	assert.Equal(t, "m2m3", w.usable())
	assert.Equal(t, 1, w.histories)
}

func TestClusterThatStillAnswersIsLeftOnlyWhenTheUserSays(t *testing.T) {
	w := newWorld(1)
	w.add(false)
	w.add(false)
	w.run(time.Second)
	require.Equal(t, "m1m2m3", w.usable())
	w.nodes[0].cluster = 0xc2
	w.busy()
	w.notice()
	w.run(time.Minute)
	assert.Equal(t, "m2m3", w.usable())

	w.nodes[1].failure, w.nodes[2].failure = errRefused, errRefused
	w.notice()
	w.run(5 * time.Second)
	assert.Empty(t, w.usable(), "it appeared beside ours, so it is no restored copy")
	w.nodes[1].failure = nil
	w.run(5 * time.Second)
	require.Equal(t, "m2", w.usable())

	w.core.Redirected()
	w.step()
	assert.Equal(t, "m1", w.usable())
	assert.Equal(t, 1, w.histories)
}

func TestEndpointThatTheClusterHasRoomForDelaysTheVoteLess(t *testing.T) {
	w := newWorld(2)
	w.nodes[0].frozen, w.nodes[1].clusterSize = true, 2
	assert.Less(t, w.until(time.Minute, w.routesTo("m2")), 600*ms)
}

func TestRedialsBackOff(t *testing.T) {
	w := newWorld(1)
	w.nodes[0].failure = errRefused
	w.until(20*time.Second, func() bool { w.core.Wanted(w.now); return false })
	assert.LessOrEqual(t, w.probes, 22)
	w.nodes[0].failure = nil
	assert.LessOrEqual(t, w.until(time.Minute, func() bool { w.core.Wanted(w.now); return w.usable() != "" }), 2200*ms)
}

func TestIdleConnectionOutlivesTheFailureOfMainOnlyIfItIsNew(t *testing.T) {
	w := settled(1)
	n := w.nodes[0]
	old := w.dial(n, Streams)
	w.run(time.Second)
	n.links[0].blackHoled = true
	w.core.Failed(n.links[0].Conn, Failure{Cause: errNoLeader, Leaderless: true}, w.now)
	old.flights = []*flight{{Call: Call{Kind: Stream}}} // so that it passes another probe
	w.run(Tick)
	old.flights = nil
	fresh := w.dial(n, Streams)
	w.run(time.Second)
	assert.True(t, old.Retired())
	assert.False(t, fresh.Retired(), "a stream may be about to take it")
	w.run(redialAfter - time.Second + Tick)
	assert.True(t, fresh.Retired())
}

func TestWritesAreHeldFromTheLossOfTheLeaderUntilAMemberHasProvedAnother(t *testing.T) {
	w := settled(3)
	w.nodes[2].links[0].traffic.Lost, w.nodes[2].failure = true, errRefused
	w.step()
	require.Equal(t, "m1m2", w.writable(), "a follower's loss says nothing of the leader")
	w.run(time.Second)

	before := w.now.Add(-ms)
	w.nodes[0].links[0].traffic.Lost, w.nodes[0].failure, w.electing = true, errRefused, true
	w.step()
	w.core.Confirm(w.nodes[1].Member, before) // a write that was committed just in time
	w.run(1500 * ms)
	assert.Equal(t, "m2", w.usable())
	assert.Empty(t, w.writable())
	w.electing, w.leader, w.term = false, 2, 3
	assert.LessOrEqual(t, w.until(time.Minute, func() bool { return w.writable() == "m2" }), 5*ms)
}

func TestOverdueWriteHasEachMemberProbedAtOnce(t *testing.T) {
	w := settled(3)
	w.nodes[1].frozen = true
	w.core.WriteOverdue()
	w.step()
	require.Empty(t, w.writable())
	w.run(5 * ms)
	assert.Equal(t, "m1m3", w.writable())
}

func TestWriteTimerLearnsWhatIsUsual(t *testing.T) {
	for _, usual := range []time.Duration{ms, 300 * ms} {
		var timer WriteTimer
		now := time.Unix(1e9, 0)
		timer.Answered(usual)
		timer.Answered(time.Minute)
		for range 60 {
			timer.Answered(usual)
		}
		assert.False(t, timer.Expired(0, now.Add(time.Hour)), "no write is open")
		timer.Sent(now)
		timer.Sent(now.Add(10 * ms))
		assert.False(t, timer.Expired(0, now.Add(usual+15*ms)))
		assert.True(t, timer.Expired(0, now.Add(usual+25*ms)))
		assert.False(t, timer.Expired(0, now.Add(time.Hour)), "it has said so")
	}
}

func TestMemberThatRefusesIsSetAsideUnlessAllDo(t *testing.T) {
	w := settled(2)
	refuse := func(i int) {
		w.nodes[i].Refused(errRefused, w.now)
		w.step()
	}
	refuse(0)
	require.Equal(t, "m1m2", w.usable(), "once may be chance")
	for _, pause := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second} {
		refuse(0)
		assert.InDelta(t, pause.Seconds(), w.until(time.Minute, w.routesTo("m1m2")).Seconds(), 0.1)
	}
	refuse(0)
	refuse(1)
	refuse(1)
	assert.Equal(t, "m1m2", w.usable())
}

func TestSignInStartsANewVote(t *testing.T) {
	w := newWorld(3)
	for _, n := range w.nodes {
		n.cluster = 0
	}
	w.run(time.Second)
	require.Equal(t, "m1m2m3", w.usable(), "someone must take the password")
	w.nodes[0].cluster, w.nodes[1].cluster, w.nodes[2].cluster = 0xc1, 0xc1, 0xc2
	w.core.SignedIn(w.now)
	w.step()
	assert.Empty(t, w.usable())
	assert.Less(t, w.until(time.Minute, w.routesTo("m1m2")), 50*ms)
}

func TestQuietClusterIsHardlyProbed(t *testing.T) {
	w := settled(3)
	idle := w.dial(w.nodes[0], Bulk)
	w.run(10 * time.Minute)
	assert.Less(t, w.probes, 60)
	assert.InDelta(t, 8, idle.probes, 1, "so that no NAT drops it")
	assert.Len(t, w.nodes[0].links, 1, "the idle connection is closed")

	for _, n := range w.nodes {
		n.links[0].traffic = Activity{Calls: 100, Answered: true}
	}
	w.probes = 0
	w.run(10 * time.Minute)
	assert.Zero(t, w.probes, "answers are evidence enough")
}

func TestMemberThatIsBehindAloneIsSickAndAllTogetherAreRestored(t *testing.T) {
	w := settled(3)
	sick := w.nodes[2]
	watch := w.call(w.dial(sick, Streams), Stream, 0)
	w.run(time.Second)
	sick.behind = true
	w.core.Behind(sick.links[0].Conn, w.now)
	w.run(time.Minute)
	assert.Equal(t, "m1m2", w.usable())
	assert.True(t, watch.ended())
	assert.Zero(t, w.histories)

	sick.behind = false
	assert.InDelta(t, 3, w.until(time.Minute, w.routesTo("m1m2m3")).Seconds(), 1.1)
	w.nodes[0].failure, w.nodes[1].behind, sick.behind = errRefused, true, true
	w.notice()
	assert.Less(t, w.until(time.Minute, func() bool { return w.histories > 0 }), time.Second)
}

func TestConnectionToAnotherClusterIsNotAdmitted(t *testing.T) {
	w := settled(1)
	n := w.nodes[0]
	ours, stray := w.dial(n, Streams), w.dial(n, Bulk)
	stray.leadsTo = 0xc2
	w.call(ours, Stream, 0)
	assert.False(t, w.core.Admits(ours.Conn))
	w.run(time.Second)
	assert.True(t, w.core.Admits(ours.Conn))
	assert.False(t, w.core.Admits(stray.Conn))

	ours.leadsTo, n.cluster = 0xc1, 0xc2
	n.links[0].traffic.Lost = true
	w.run(time.Minute)
	assert.Empty(t, w.usable(), "while one connection reaches our cluster, it has not been replaced")
}

func TestFurtherConnectionMustShowTheClustersID(t *testing.T) {
	w := settled(3)
	ours, stray := w.dial(w.nodes[0], Bulk), w.dial(w.nodes[0], Bulk)
	stray.leadsTo = 0xc2
	assert.False(t, w.core.Admits(ours.Conn))
	w.run(time.Second)
	assert.True(t, w.core.Admits(ours.Conn))
	assert.False(t, w.core.Admits(stray.Conn))

	for _, n := range w.nodes { // the cluster is replaced, and this connection still leads to the old one
		n.cluster = 0xc3
	}
	w.core.identity.id = 0xc3
	assert.False(t, w.core.Admits(ours.Conn))
}

func TestPatientWritesWaitOutAStalledLink(t *testing.T) {
	for _, c := range []struct {
		retryable      bool
		timeout, stays time.Duration
	}{{false, 0, 10 * time.Second}, {true, 0, 5 * time.Second}, {true, 4 * time.Second, 3 * time.Second}} {
		w := settled(3)
		w.nodes[0].frozen = true
		write := w.call(w.nodes[0].links[0], Write, c.timeout)
		write.AwaitReply, write.Retryable = true, c.retryable
		assert.InDelta(t, c.stays.Seconds(), w.until(time.Minute, write.ended).Seconds(), 0.2)
	}
}
