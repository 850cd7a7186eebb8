package plugin

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/records"
)

// changeCounter counts the calls of PodChanged.
type changeCounter struct {
	provider.Observer
	count int
}

func (c *changeCounter) PodChanged(types.UID) { c.count++ }

func TestTransitions(t *testing.T) {
	triggers := []trigger{
		onAttemptStarted, onAttemptEnded, onAttemptWithdrawn, onOutcomeUnknown, onRefused, onSpecChanged,
		onJobFound, onDeleteFailed, onDeleted, onEnded, onRemove,
	}
	// A trigger that a row lacks must change nothing.
	for from, moves := range map[podState]map[trigger]podState{
		stateUnsubmitted: {
			onAttemptStarted: stateSubmitting, onRefused: stateRefused, onOutcomeUnknown: stateUnconfirmed,
			onJobFound: stateSubmitted, onEnded: stateCleared, onRemove: stateRemoving,
		},
		stateRefused: {
			onSpecChanged: stateUnsubmitted, onOutcomeUnknown: stateUnconfirmed,
			onJobFound: stateSubmitted, onEnded: stateCleared, onRemove: stateRemoving,
		},
		stateSubmitting: {
			onAttemptEnded: stateUnsubmitted, onRefused: stateRefused, onOutcomeUnknown: stateUnconfirmed,
			onJobFound: stateSubmitted, onRemove: stateRemoving,
		},
		stateUnconfirmed: {onAttemptWithdrawn: stateUnsubmitted, onJobFound: stateSubmitted, onEnded: stateFinished, onRemove: stateRemoving},
		stateSubmitted:   {onDeleteFailed: stateCancelling, onDeleted: stateCancelled, onEnded: stateFinished, onRemove: stateRemoving},
		stateCancelling:  {onDeleted: stateCancelled, onEnded: stateFinished, onRemove: stateRemoving},
		stateCancelled:   {onEnded: stateCleared, onRemove: stateRemoved},
		stateFinished:    {onDeleted: stateCleared, onRemove: stateRemoving},
		stateCleared:     {onRemove: stateRemoved},
		stateRemoving:    {onDeleted: stateRemoved},
		stateRemoved:     {},
	} {
		for _, on := range triggers {
			want, moves := moves[on]
			if !moves {
				want = from
			}
			changes := &changeCounter{}
			p := &plugin{settings: new(Settings), host: provider.Host{Observer: changes}}
			j := &podJob{state: from, waiting: &waitingReason{}, retryAt: time.Now()}
			if moved := p.transition(j, on); j.state != want || moved != moves || j.dirty != moves {
				t.Errorf("%s on %s: got %s, moved %t, dirty %t; want %s", from, on, j.state, moved, j.dirty, want)
			}
			if progress := want.stage() != from.stage(); (j.waiting == nil) != progress || j.retryAt.IsZero() != progress || (changes.count > 0) != progress {
				t.Errorf("%s on %s: a new stage, and nothing else, must be reported and end the waiting and the back-off", from, on)
			}
		}
	}
}

func TestCheckpointsKeepTheirFormat(t *testing.T) {
	pod := newPod()
	pod.UID = "u"
	outline, _ := json.Marshal(pod)
	const entries = `"journal":{"Stage":"Submitting","Detail":"a"},"due":{"Stage":"Submitted","Detail":"42"},`
	const rest = `"containers":{"main":[{"name":"main","state":{},"lastState":{},"ready":false,"restartCount":0,"image":"","imageID":""}]},` +
		`"reason":"R","message":"m","token":{"issued":"2026-01-01T00:00:00Z","expires":"2026-01-02T00:00:00Z"}`
	for _, c := range []struct {
		stage, flags string
		restored     podState
		savedBy      []podState
	}{
		{"unsent", "", stateUnsubmitted, []podState{stateUnsubmitted, stateRefused}},
		{"unsure", "", stateUnconfirmed, []podState{stateSubmitting, stateUnconfirmed}},
		{"accepted", "", stateSubmitted, []podState{stateSubmitted, stateCancelling}},
		{"cancelled", `,"cleared":true`, stateCancelled, []podState{stateCancelled}},
		{"finished", "", stateFinished, []podState{stateFinished}},
		{"finished", `,"cleared":true`, stateCleared, []podState{stateCleared}},
		{"finished", `,"removed":true`, stateRemoving, []podState{stateRemoving}},
	} {
		p := &plugin{settings: new(Settings), checkpoints: records.Folder[jobCheckpoint](t.TempDir()), jobs: map[types.UID]*podJob{}}
		path := p.checkpoints.Path(pod.UID)
		file := fmt.Sprintf(`{"pod":%s,"private":true,"stage":%q,%s%s%s}`, outline, c.stage, entries, rest, c.flags)
		write(t, path, []byte(file))
		if err := p.restore(); err != nil || p.jobs[pod.UID].state != c.restored {
			t.Fatalf("%s%s: got %+v, %v", c.stage, c.flags, p.jobs[pod.UID], err)
		}
		for _, state := range c.savedBy {
			j := p.jobs[pod.UID]
			j.state, j.dirty = state, true
			write(t, path, nil)
			p.trySave(j)
			saved, _ := os.ReadFile(path)
			if diff := cmp.Diff(file, string(saved)); diff != "" {
				t.Errorf("%s: %s", state, diff)
			}
		}
	}
}
