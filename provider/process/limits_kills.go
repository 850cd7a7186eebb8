package process

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// oomKills holds the runs that were killed for their memory, as a cgroup would. The next
// agent may be the one that sees such a run end, so each has an empty file.
type oomKills struct {
	dir string

	mu sync.Mutex
	// runs gives the pod of each run that this agent killed, for when the disk is full.
	runs map[string]types.UID
}

func openOOMKills(stateDir string) (*oomKills, error) {
	k := &oomKills{dir: filepath.Join(stateDir, "oomkills"), runs: map[string]types.UID{}}
	return k, os.MkdirAll(k.dir, 0o700)
}

func (k *oomKills) file(c supervisor.Container) string {
	return filepath.Join(k.dir, string(c.Pod.UID), c.ID)
}

func (k *oomKills) add(c supervisor.Container) error {
	k.mu.Lock()
	k.runs[c.ID] = c.Pod.UID
	k.mu.Unlock()
	return errors.Join(os.MkdirAll(filepath.Dir(k.file(c)), 0o700), os.WriteFile(k.file(c), nil, 0o600))
}

func (k *oomKills) has(c supervisor.Container) bool {
	_, err := os.Stat(k.file(c))
	k.mu.Lock()
	defer k.mu.Unlock()
	return err == nil || k.runs[c.ID] != ""
}

func (k *oomKills) remove(c supervisor.Container) error {
	k.mu.Lock()
	delete(k.runs, c.ID)
	k.mu.Unlock()
	return os.RemoveAll(k.file(c))
}

func (k *oomKills) removePod(uid types.UID) error {
	k.mu.Lock()
	maps.DeleteFunc(k.runs, func(_ string, pod types.UID) bool { return pod == uid })
	k.mu.Unlock()
	return os.RemoveAll(filepath.Join(k.dir, string(uid)))
}
