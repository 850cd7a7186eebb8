package plugin

import (
	"errors"
	"log/slog"
	"path/filepath"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/records"
)

// record is the part of a job that the state directory keeps, for when the pod has
// left the API server or its final status has not reached it. It holds no Secret's
// value, and never permits a submission: only the journal does.
type record struct {
	// Pod is the outline.
	Pod *v1.Pod `json:"pod"`
	// Private says that the pod uses Secrets.
	Private bool  `json:"private,omitempty"`
	Stage   stage `json:"stage"`
	// Journal is the last entry that was seen, and Due the one that is yet to be written.
	Journal provider.Submission `json:"journal,omitzero"`
	Due     provider.Submission `json:"due,omitzero"`

	Containers containers `json:"containers"`
	Reason     string     `json:"reason,omitempty"`
	Message    string     `json:"message,omitempty"`
	Token      tokenLife  `json:"token,omitzero"`

	// Cleared says that the plugin is known to hold nothing of the pod.
	Cleared bool `json:"cleared,omitempty"`
	// Removed says that only /delete is left to do.
	Removed bool `json:"removed,omitempty"`
}

// store is the folder that holds one file for each pod's record.
type store struct{ records.Folder[record] }

func newStore(stateDir string) store {
	return store{records.Folder[record](filepath.Join(stateDir, "plugin"))}
}

// load skips a damaged record, since the pod's status has all that a live pod needs.
func (s store) load(log *slog.Logger) ([]record, error) {
	paths, err := s.Open()
	if err != nil {
		return nil, err
	}
	var loaded []record
	for _, path := range paths {
		r, err := s.readValid(path)
		if err != nil {
			log.Warn("Skipping a damaged record; if its pod is gone, cancel the job by hand", "path", path, "err", err)
			continue
		}
		loaded = append(loaded, r)
	}
	return loaded, nil
}

func (s store) readValid(path string) (record, error) {
	r, err := s.Read(path)
	if err != nil {
		return r, err
	}
	if r.Pod == nil || s.Path(r.Pod.UID) != path || len(r.Containers.Main) == 0 {
		return r, errors.New("it does not describe the pod of its name")
	}
	switch r.Stage {
	case unsent, unsure, accepted, cancelled, finished:
		return r, nil
	}
	return r, errors.New("its stage is unknown")
}

// save brings the job's record up to date, and forgets a job of which nothing is left.
func (p *plugin) save(j *job) error {
	j.saving.Lock()
	defer j.saving.Unlock()
	p.mu.Lock()
	r, unsaved := j.record, j.unsaved
	r.Containers, j.unsaved = r.Containers.clone(), false
	if j.sending && r.Stage == unsent {
		r.Stage = unsure
	}
	p.mu.Unlock()
	if !unsaved {
		return nil
	}

	var err error
	gone := r.Removed && r.Cleared
	if gone {
		err = p.store.Remove(j.uid)
	} else {
		err = p.store.Save(j.uid, r)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		j.unsaved = true
	} else if gone {
		delete(p.jobs, j.uid)
	}
	return err
}

// trySave is for changes that must be reported even with a full disk.
func (p *plugin) trySave(j *job) {
	if err := p.save(j); err != nil {
		p.host.Log.Warn("Cannot save a pod's record", "uid", j.uid, "err", err)
	}
}
