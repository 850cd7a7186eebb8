package confine

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/landlock-lsm/go-landlock/landlock"
	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"
)

// restrictWithLandlock asks for ABI 3, the first that guards truncation, and for
// nothing later. So a pod is treated alike on every kernel from 6.2 on.
func restrictWithLandlock(grants []grant) error {
	if abi, err := ll.LandlockGetABIVersion(); err != nil {
		return fmt.Errorf("the kernel offers no Landlock: %w", err)
	} else if abi < 3 {
		return fmt.Errorf("the kernel's Landlock has ABI %d, and ABI 3 of Linux 6.2 is needed", abi)
	}
	allowed := stdioRules()
	for _, g := range grants {
		if g.access == hidden && !g.listable || g.kind == fs.ModeSymlink {
			continue
		}
		fd, err := g.open()
		if err != nil {
			return err
		} else if fd >= 0 {
			defer unix.Close(fd)
			allowed = append(allowed, g.landlockRule(descriptorPath(fd)))
		}
	}
	ruleset, flags, err := landlock.V3.NewRulesetFD(allowed...)
	if err != nil {
		return err
	}
	defer unix.Close(ruleset)
	return os.NewSyscallError("landlock_restrict_self", ll.LandlockRestrictSelf(ruleset, flags))
}

func (g grant) landlockRule(path string) landlock.Rule {
	switch {
	case g.listable:
		return landlock.PathAccess(ll.AccessFSReadDir, path)
	case g.access == readOnly && g.kind.IsDir():
		return landlock.RODirs(path)
	case g.access == readOnly:
		return landlock.ROFiles(path)
	case !g.kind.IsDir():
		return landlock.RWFiles(path)
	case g.access == devices:
		return landlock.CompositeRule(landlock.RODirs(path), landlock.RWFiles(path))
	}
	return landlock.RWDirs(path).WithRefer()
}

// stdioRules keep /dev/stdout and its like working. They lead to FIFOs of the keeper,
// which are in a hidden folder.
func stdioRules() []landlock.Rule {
	var allowed []landlock.Rule
	for fd := range 3 {
		// A pipe has no path, and needs no rule.
		target, _ := os.Readlink(descriptorPath(fd))
		if info, err := os.Stat(descriptorPath(fd)); err == nil && info.Mode().Type() == fs.ModeNamedPipe && filepath.IsAbs(target) {
			allowed = append(allowed, landlock.RWFiles(descriptorPath(fd)))
		}
	}
	return allowed
}
