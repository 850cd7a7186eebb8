package podsync

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestOnlyAStatusThatNobodyWaitsForIsDebouncedLong(t *testing.T) {
	ready := &v1.PodStatus{
		Phase:             v1.PodRunning,
		Conditions:        []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue}},
		ContainerStatuses: []v1.ContainerStatus{{Ready: true, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}},
	}
	unready := func(s *v1.PodStatus) { s.Conditions[0].Status = v1.ConditionFalse }
	exited := func(s *v1.PodStatus) {
		s.ContainerStatuses[0].State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}
	}
	for name, tc := range map[string]struct {
		deleted bool
		change  func(*v1.PodStatus)
		want    time.Duration
	}{
		"address":          {false, func(s *v1.PodStatus) { s.PodIP = "10.0.0.2" }, longDebounce},
		"unready":          {false, unready, shortDebounce},
		"exited":           {false, exited, shortDebounce},
		"deleted":          {true, func(s *v1.PodStatus) { s.ObservedGeneration, s.Conditions[0].ObservedGeneration = 2, 2 }, longDebounce},
		"deleted, unready": {true, unready, shortDebounce},
		"deleted, exited":  {true, exited, longDebounce},
		"error": {false, func(s *v1.PodStatus) {
			s.ContainerStatuses[0].State = v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "ErrImagePull"}}
		}, shortDebounce},
	} {
		server, next := &v1.Pod{}, ready.DeepCopy()
		if tc.deleted {
			server.DeletionTimestamp = &metav1.Time{}
		}
		tc.change(next)
		if got := new(debouncer).delay(server, ready, next, time.Now()); got != tc.want {
			t.Errorf("%s: debounced for %s, want %s", name, got, tc.want)
		}
	}
}

func TestFirstStatusesOfABurstAreSpreadOut(t *testing.T) {
	var d debouncer
	for _, now := range []time.Time{time.Unix(0, 0), time.Unix(0, 0).Add(longDebounce)} {
		for i := range 100 {
			want := min(shortDebounce+time.Duration(i)*firstStatusSpacing, longDebounce)
			if got := d.delay(&v1.Pod{}, nil, &v1.PodStatus{}, now); got != want {
				t.Fatalf("pod %d: debounced for %s, want %s", i, got, want)
			}
		}
	}
}

// history is what has happened to one pod, which the watch first showed as Pending at version 1.
type history struct {
	state    writeState
	debounce debouncer
	now      time.Time
}

type event func(*history)

func podAt(version int, phase v1.PodPhase) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "uid-1", ResourceVersion: strconv.Itoa(version)}, Status: v1.PodStatus{Phase: phase}}
}

func set(phase v1.PodPhase) event {
	return func(h *history) { h.state.setDesired(&v1.PodStatus{Phase: phase}, false, &h.debounce, h.now) }
}

func intermediate(phase v1.PodPhase, podIP string) event {
	return func(h *history) {
		h.state.setDesired(&v1.PodStatus{Phase: phase, PodIP: podIP}, true, &h.debounce, h.now)
	}
}

func elapsed(d time.Duration) event { return func(h *history) { h.now = h.now.Add(d) } }

func watched(version int, phase v1.PodPhase) event {
	return func(h *history) { h.state.observeWatch(podAt(version, phase)) }
}

// reread is the copy that is fetched after a conflict, for a request that was based on the first.
func reread(version int, phase v1.PodPhase) event {
	return func(h *history) { h.state.observeResponse(podAt(1, v1.PodPending), podAt(version, phase)) }
}

// sent begins a write, which fails unless accepted or refused follows.
func sent(h *history) { h.state.due = time.Time{} }

func accepted(version int, phase v1.PodPhase) event {
	return func(h *history) {
		h.state.observeResponse(h.state.server, podAt(version, phase))
		h.state.flushed, h.state.flushedVersion = h.state.desired, strconv.Itoa(version)
	}
}

func refused(h *history) { h.state.flushed, h.state.flushedVersion = h.state.desired, "" }

func deleted(h *history) { h.state.deleteRequested = true }

func (h *history) next() string {
	var steps []string
	plan := h.state.plan(h.now)
	if plan.wait > 0 {
		steps = append(steps, "wait "+plan.wait.String())
	}
	if d := plan.deletion; d != nil {
		steps = append(steps, fmt.Sprintf("delete %s in %ds", *d.Preconditions.UID, *d.GracePeriodSeconds))
	}
	if plan.status != nil && !sameOwnFields(&h.state.server.Status, plan.status) {
		steps = append(steps, fmt.Sprintf("write %s over %s", plan.status.Phase, h.state.server.ResourceVersion))
	}
	return strings.Join(steps, ", or else ")
}

func TestWhatIsWrittenWhen(t *testing.T) {
	const pending, running, succeeded, failed = v1.PodPending, v1.PodRunning, v1.PodSucceeded, v1.PodFailed
	const moment, ip = 300 * time.Millisecond, "10.0.0.2"
	for name, tc := range map[string]struct {
		events []event
		want   string
	}{
		"no status is set":                 {[]event{watched(2, running)}, ""},
		"a status is written at once":      {[]event{set(running)}, "write Running over 1"},
		"the server has it already":        {[]event{watched(2, running), set(running)}, ""},
		"it is written once":               {[]event{set(running), sent, accepted(2, running), watched(2, running), set(running)}, ""},
		"only the last is written":         {[]event{set(running), set(succeeded)}, "write Succeeded over 1"},
		"a failed write is repeated":       {[]event{set(running), sent}, "write Running over 1"},
		"a refused write is repeated":      {[]event{set(running), sent, refused}, "write Running over 1"},
		"the server dropped a field":       {[]event{intermediate(running, ip), sent, accepted(2, running)}, ""},
		"another writer undid it":          {[]event{set(running), sent, accepted(2, running), watched(3, pending)}, "write Running over 3"},
		"another writer changed no status": {[]event{set(running), sent, accepted(2, running), watched(3, running)}, ""},

		"an intermediate status waits":       {[]event{intermediate(running, "")}, "wait 1s"},
		"but no longer than a second":        {[]event{intermediate(running, ""), elapsed(time.Second)}, "write Running over 1"},
		"the next does not postpone it":      {[]event{intermediate(pending, ""), elapsed(moment), intermediate(running, "")}, "wait 700ms"},
		"a final status ends the wait":       {[]event{intermediate(pending, ""), set(running)}, "write Running over 1"},
		"even if it is the same":             {[]event{intermediate(running, ""), set(running)}, "write Running over 1"},
		"a final status is not held back":    {[]event{set(running), intermediate(running, ip)}, "write Running over 1"},
		"an address alone waits long":        {[]event{set(running), sent, accepted(2, running), intermediate(running, ip)}, "wait 15s"},
		"unless the last write has failed":   {[]event{set(running), sent, intermediate(running, ip)}, "wait 1s"},
		"an urgent change shortens the wait": {[]event{set(pending), sent, accepted(1, pending), intermediate(pending, ip), intermediate(running, ip)}, "wait 1s"},

		"a conflict is retried on the new copy":  {[]event{set(running), sent, reread(5, pending)}, "write Running over 5"},
		"a lagging watch does not replace it":    {[]event{set(running), sent, reread(10, pending), watched(9, pending)}, "write Running over 10"},
		"a slow response replaces no newer copy": {[]event{set(running), sent, watched(6, pending), reread(5, pending)}, "write Running over 6"},
		"a restored server's versions go back":   {[]event{watched(9, running), set(running), watched(4, pending)}, "write Running over 4"},

		"Running does not go back to Pending":   {[]event{watched(2, running), set(pending)}, ""},
		"an ended pod does not run again":       {[]event{watched(2, failed), set(running)}, ""},
		"a terminal phase does not change":      {[]event{watched(2, failed), set(succeeded)}, ""},
		"the pod ended during a conflict":       {[]event{set(running), sent, reread(2, failed)}, ""},
		"a status with no phase keeps the last": {[]event{watched(2, running), set("")}, ""},

		"a deletion names the UID":            {[]event{set(failed), sent, accepted(2, failed), deleted}, "delete uid-1 in 0s"},
		"an undeleted pod gets its status":    {[]event{set(failed), deleted}, "delete uid-1 in 0s, or else write Failed over 1"},
		"an ended pod is not deleted unasked": {[]event{set(failed), sent, accepted(2, failed)}, ""},
	} {
		h := &history{state: writeState{server: podAt(1, pending)}, now: time.Unix(1000, 0)}
		for _, happen := range tc.events {
			happen(h)
		}
		if got := h.next(); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
