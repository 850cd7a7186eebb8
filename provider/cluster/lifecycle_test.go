package cluster

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func TestEachEventLeadsToItsStateAndAction(t *testing.T) {
	const (
		fresh     = "metadata: {name: web}"
		submitted = fresh + ", status: {conditions: [{type: virtual-kubelet.io/Submitted, reason: Submitted}]}"
		uidOnly   = "metadata: {uid: home}"
	)
	event := func(kind podEventKind, pod string) podEvent {
		return podEvent{kind: kind, pod: parse[*v1.Pod](t, "{"+pod+"}")}
	}
	var (
		sync, syncSubmitted = event(eventSync, fresh), event(eventSync, submitted)
		stop, stopSubmitted = event(eventStop, fresh), event(eventStop, submitted)
		stopUID             = event(eventStop, uidOnly)
		stopUIDConnected    = podEvent{kind: eventStop, pod: stopUID.pod, connected: true}

		gated     = event(eventObserved, "spec: {schedulingGates: [{name: "+handOverGate+"}]}")
		running   = event(eventObserved, "status: {phase: Running}")
		deleting  = event(eventObserved, `metadata: {deletionTimestamp: "2026-01-01T00:00:00Z"}`)
		succeeded = event(eventObserved, "status: {phase: Succeeded}")
		namesake  = event(eventObserved, "metadata: {uid: other}")

		absent, reported, remove = podEvent{kind: eventAbsent}, podEvent{kind: eventReported}, podEvent{kind: eventRemove}
	)
	type transition struct {
		event  podEvent
		state  podState
		action podAction
	}
	for from, row := range map[podState]struct {
		path        []podEvent
		transitions []transition
	}{
		podDiscovered: {nil, []transition{
			{sync, podUnsubmitted, actionCreate},
			{syncSubmitted, podUnobserved, actionLookUp},
			{event(eventSync, "status: {phase: Running}"), podUnobserved, actionLookUp},
			{event(eventSync, "status: {containerStatuses: [{containerID: c}]}"), podUnobserved, actionLookUp},
			{gated, podDiscovered, actionNone},
			{succeeded, podTerminated, actionNone},
			{stopUID, podTerminating, actionStop},
			{stopUIDConnected, podGone, actionNone},
			{stopSubmitted, podTerminating, actionLookUp},
		}},
		podUnsubmitted: {[]podEvent{sync}, []transition{
			{gated, podGated, actionRelease},
			{syncSubmitted, podUnobserved, actionLookUp},
			{reported, podUnsubmitted, actionCreate},
			{stop, podGone, actionNone},
		}},
		podUnobserved: {[]podEvent{syncSubmitted}, []transition{
			{sync, podUnobserved, actionLookUp},
			{gated, podGated, actionRelease},
			{running, podReleased, actionUpdate},
			{absent, podGone, actionNone},
			{stopSubmitted, podTerminating, actionLookUp},
		}},
		podGated: {[]podEvent{gated, sync}, []transition{
			{syncSubmitted, podGated, actionRelease},
			{running, podReleased, actionUpdate},
			{stop, podTerminating, actionStop},
			{absent, podGone, actionNone},
		}},
		podReleased: {[]podEvent{running, sync}, []transition{
			{gated, podReleased, actionUpdate},
			{deleting, podReleased, actionNone},
			{reported, podReleased, actionUpdate},
			{stopUIDConnected, podTerminating, actionStop},
			{succeeded, podTerminated, actionNone},
			{namesake, podGone, actionNone},
			{absent, podGone, actionNone},
		}},
		podTerminating: {[]podEvent{gated, stop}, []transition{
			{running, podTerminating, actionStop},
			{reported, podTerminating, actionStop},
			{succeeded, podTerminated, actionNone},
			{absent, podGone, actionNone},
		}},
		podTerminated: {[]podEvent{sync, succeeded}, []transition{
			{running, podTerminated, actionNone},
			{stop, podTerminated, actionNone},
			{absent, podGone, actionNone},
			{reported, podFinished, actionNone},
		}},
		podGone: {[]podEvent{sync, stop}, []transition{
			{gated, podGone, actionNone},
			{reported, podFinished, actionNone},
		}},
		podFinished: {[]podEvent{sync, succeeded, reported}, []transition{
			{sync, podFinished, actionNone},
			{absent, podFinished, actionNone},
			{remove, podRemoving, actionNone},
		}},
		podRemoving: {[]podEvent{sync, stop, reported, remove}, []transition{{running, podRemoving, actionNone}}},
	} {
		start := podLifecycle{home: stopUID.pod}
		for _, event := range row.path {
			start.advance(event)
		}
		equal(t, from, start.state)
		for i, want := range row.transitions {
			l := start
			l.advance(want.event)
			if action := l.nextAction(l.remote != nil); l.state != want.state || action != want.action {
				t.Errorf("row %d of state %d: got state %d and action %d, want %d and %d", i, from, l.state, action, want.state, want.action)
			}
			if l.remote != nil && !l.ended() && l.nextAction(false) != actionLookUp {
				t.Errorf("row %d of state %d: a pod that the watch has lost is not looked up", i, from)
			}
		}
	}
}

func TestStopKeepsTheEarliestDeadline(t *testing.T) {
	l, now := podLifecycle{remote: &v1.Pod{}}, time.Now()
	for _, by := range []time.Time{now.Add(time.Minute), now, now.Add(time.Hour)} {
		l.advance(podEvent{kind: eventStop, pod: &v1.Pod{}, stopBy: by})
	}
	equal(t, now, *l.stopBy)
}

func TestStopAfterTheFinalStatusDoesNotChangeIt(t *testing.T) {
	var l podLifecycle
	home := homePod(t, "{}")
	for _, event := range []podEvent{{kind: eventSync, pod: home}, {kind: eventAbsent}, {kind: eventReported}, {kind: eventStop, pod: home}} {
		l.advance(event)
	}
	equal(t, "Failed/RemotePodDeleted", describe(l.status(provider.Problem{})))
}
