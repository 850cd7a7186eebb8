package process

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider"
)

// CheckHost says what the host lacks for this provider. It changes nothing on the host, and the
// state directory need not exist yet.
func (s *Settings) CheckHost() error {
	agent, err := currentUser()
	if err != nil {
		return err
	}
	if agent.isRoot() {
		return checkWayTo(s.stateDir)
	}
	found, err := findIsolation(context.Background(), agent, s.Unconfined)
	if err == nil {
		s.isolation = &found
	}
	return err
}

// checkWayTo fails if pods' users cannot pass through a folder above the state directory.
func checkWayTo(stateDir string) error {
	dir, err := filepath.EvalSymlinks(stateDir)
	if err == nil {
		dir = filepath.Dir(dir)
	}
	// The agent will make the missing folders, open to all.
	for above := stateDir; errors.Is(err, fs.ErrNotExist) && above != filepath.Dir(above); {
		above = filepath.Dir(above)
		dir, err = filepath.EvalSymlinks(above)
	}
	if err != nil {
		return err
	}
	for ; ; dir = filepath.Dir(dir) {
		info, err := os.Stat(dir)
		if err != nil {
			return err
		}
		if info.Mode()&0o001 == 0 {
			return fmt.Errorf("pods run under users of their own, who cannot reach the state directory %s: %w", stateDir,
				provider.Fix("set VKUBELET_STATE_DIR to a folder outside "+dir+", or run `chmod o+x` on that"))
		}
		if dir == filepath.Dir(dir) {
			return nil
		}
	}
}
