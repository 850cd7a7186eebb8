package proc

import (
	"os/exec"
	"path/filepath"
)

// LookPath finds a program in a list of folders such as PATH is. It skips relative ones.
func LookPath(name, path string) (file string, found bool) {
	for _, dir := range filepath.SplitList(path) {
		if file, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(file) {
			return file, true
		}
	}
	return "", false
}
