package confine

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"

	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// mountTable is in the kernel's order, in which a mount follows those that it covers.
type mountTable []*mountinfo.Info

func readMounts() (mountTable, error) { return mountinfo.GetMounts(nil) }

// holding takes a real path. It returns nil only in a chroot, whose own mount is not listed.
func (t mountTable) holding(path string) (found *mountinfo.Info) {
	for _, m := range t {
		if volume.Within(path, m.Mountpoint) && (found == nil || len(m.Mountpoint) >= len(found.Mountpoint)) {
			found = m
		}
	}
	return found
}

// withAliases adds to real paths the others at which bind mounts show the same files.
func (t mountTable) withAliases(paths []string) (all []string) {
	for _, path := range paths {
		all = append(all, path)
		own := t.holding(path)
		if own == nil {
			continue
		}
		inside := filepath.Join(own.Root, strings.TrimPrefix(path, own.Mountpoint))
		for _, m := range t {
			original, alias := path, m.Mountpoint
			switch {
			case m == own || m.Major != own.Major || m.Minor != own.Minor:
				continue
			case volume.Within(inside, m.Root):
				alias = filepath.Join(alias, strings.TrimPrefix(inside, m.Root))
			case volume.Within(m.Root, inside):
				original = filepath.Join(path, strings.TrimPrefix(m.Root, inside))
			default:
				continue
			}
			// Another mount may cover either.
			if alias != "/" && sameFile(original, alias) {
				all = append(all, alias)
			}
		}
	}
	return all
}

func sameFile(a, b string) bool {
	first, errA := os.Lstat(a)
	second, errB := os.Lstat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}
