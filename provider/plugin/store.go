package plugin

import (
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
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

	// Cleared says that the plugin is known to hold nothing of the pod.
	Cleared bool `json:"cleared,omitempty"`
	// Removed says that only /delete is left to do.
	Removed bool `json:"removed,omitempty"`
}

// store is a folder of records.
type store string

const recordSuffix = ".json"

func (s store) path(uid types.UID) string { return filepath.Join(string(s), string(uid)+recordSuffix) }

// load skips a damaged record, since the pod's status has all that a live pod needs.
func (s store) load(log *slog.Logger) ([]record, error) {
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(s))
	if err != nil {
		return nil, err
	}
	var records []record
	for _, entry := range entries {
		path := filepath.Join(string(s), entry.Name())
		if strings.HasPrefix(entry.Name(), ".") {
			// The remains of an interrupted save.
			if err := os.RemoveAll(path); err != nil {
				return nil, err
			}
			continue
		}
		r, err := s.read(path)
		if err != nil {
			log.Warn("Skipping a damaged record; if its pod is gone, cancel the job by hand", "path", path, "err", err)
			continue
		}
		records = append(records, r)
	}
	return records, nil
}

func (s store) read(path string) (r record, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	if err := json.Unmarshal(data, &r); err != nil {
		return r, err
	}
	if r.Pod == nil || s.path(r.Pod.UID) != path || len(r.Containers.Main) == 0 {
		return r, errors.New("it does not describe the pod of its name")
	}
	switch r.Stage {
	case unsent, unsure, accepted, cancelled, finished:
		return r, nil
	}
	return r, errors.New("its stage is unknown")
}

func (s store) save(r record) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return renameio.WriteFile(s.path(r.Pod.UID), data, 0o600, renameio.WithTempDir(string(s)))
}

func (s store) remove(uid types.UID) error {
	if err := os.Remove(s.path(uid)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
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
		err = p.store.remove(j.uid)
	} else {
		err = p.store.save(r)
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
