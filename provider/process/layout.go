package process

import (
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider"
)

// shortDir, in the state directory, has the folders whose paths pods use. Its name and
// theirs are short, as the path of a Unix socket must fit in about a hundred bytes.
const shortDir = "p"

// layout says where the agent keeps its pods' files.
type layout struct {
	// stateDir is real: it has no symbolic link on the way.
	stateDir string
	memory   *memoryFolder
}

func openLayout(host provider.Host) (layout, error) {
	stateDir, err := filepath.EvalSymlinks(host.StateDir)
	if err != nil {
		return layout{}, err
	}
	return layout{stateDir, openMemoryFolder(stateDir, tmpfsPlaces, host.Log)}, makeDir(filepath.Join(stateDir, shortDir), 0o711)
}
