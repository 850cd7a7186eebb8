package plugin

import (
	"errors"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/records"
)

// jobCheckpoint is the part of a podJob that the state directory keeps, for when the pod has
// left the API server or its final status has not reached it. It holds no Secret's
// value, and never permits a submission: only the journal does.
type jobCheckpoint struct {
	Outline     *v1.Pod             `json:"pod"`
	HasSecrets  bool                `json:"private,omitempty"`
	Stage       jobStage            `json:"stage"`
	JournalSeen provider.Submission `json:"journal,omitzero"`
	JournalDue  provider.Submission `json:"due,omitzero"`
	Containers  containerStatuses   `json:"containers"`
	Reason      string              `json:"reason,omitempty"`
	Message     string              `json:"message,omitempty"`
	Token       tokenLife           `json:"token,omitzero"`
	// Cleared says that the plugin needs no further /delete, and Removed that nothing else is left to do.
	Cleared bool `json:"cleared,omitempty"`
	Removed bool `json:"removed,omitempty"`
}

func checkpointFolder(stateDir string) records.Folder[jobCheckpoint] {
	return records.Folder[jobCheckpoint](filepath.Join(stateDir, "plugin"))
}

func (j *podJob) checkpoint() jobCheckpoint {
	c := jobCheckpoint{
		Outline: j.outline, HasSecrets: j.textLimit == noText, Stage: j.state.stage(), JournalSeen: j.journalSeen, JournalDue: j.journalDue,
		Containers: j.containers.clone(), Reason: j.reason, Message: j.message, Token: j.token,
		Cleared: j.state.is(stateCancelled, stateCleared, stateRemoved), Removed: j.state.removed(),
	}
	if j.state == stateSubmitting {
		// An agent that reads this cannot know whether the request went out.
		c.Stage = stageUnsure
	}
	return c
}

// state returns the state in which a restarted agent finds the pod, or "" for an unknown stage.
func (c jobCheckpoint) state() podState {
	switch {
	case c.Removed:
		return stateRemoving
	case c.Stage == stageFinished && c.Cleared:
		return stateCleared
	}
	return map[jobStage]podState{
		stageUnsent: stateUnsubmitted, stageUnsure: stateUnconfirmed, stageAccepted: stateSubmitted,
		stageCancelled: stateCancelled, stageFinished: stateFinished,
	}[c.Stage]
}

// restore reads the checkpoints. It skips a damaged one, since the pod's status has all that a live pod needs.
func (p *plugin) restore() error {
	paths, err := p.checkpoints.Open()
	for _, path := range paths {
		c, err := p.checkpoints.Read(path)
		if err == nil && (c.Outline == nil || p.checkpoints.Path(c.Outline.UID) != path || len(c.Containers.Main) == 0 || c.state() == "") {
			err = errors.New("it does not describe the pod of its name")
		}
		if err != nil {
			p.host.Log.Warn("skipping a damaged record; if its pod is gone, cancel the job by hand", "path", path, "error", err)
			continue
		}
		j := &podJob{
			uid: c.Outline.UID, state: c.state(), outline: c.Outline, journalSeen: c.JournalSeen, journalDue: c.JournalDue,
			containers: c.Containers, reason: c.Reason, message: c.Message, token: c.Token,
		}
		if !c.HasSecrets {
			// The checkpoint need not say whether there is a token.
			j.textLimit = shortText
		}
		p.track(j)
	}
	return err
}

// save brings the pod's checkpoint up to date, and forgets a pod of which nothing is left.
func (p *plugin) save(j *podJob) (err error) {
	j.saveMu.Lock()
	defer j.saveMu.Unlock()
	p.mu.Lock()
	checkpoint, dirty, gone := j.checkpoint(), j.dirty, j.state == stateRemoved
	j.dirty = false
	p.mu.Unlock()
	switch {
	case !dirty:
		return nil
	case gone:
		err = p.checkpoints.Remove(j.uid)
	default:
		err = p.checkpoints.Save(j.uid, checkpoint)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		j.dirty = true
	} else if gone {
		delete(p.jobs, j.uid)
	}
	return err
}

// trySave is for changes that must be reported even with a full disk.
func (p *plugin) trySave(j *podJob) {
	if err := p.save(j); err != nil {
		p.host.Log.Warn("cannot save a pod's record", "uid", j.uid, "error", err)
	}
}
