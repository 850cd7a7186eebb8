package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

func TestMain(m *testing.M) {
	flag.DurationVar(&expect.Patience, "patience", expect.Patience, "how long any one wait may take")
	if err := machine.Install("../tools"); err != nil {
		os.Exit(fail(err))
	}
	if why := tools.CheckContainers("busybox"); why != nil {
		os.Exit(tools.Skip(why))
	}
	if err := putProgramsOnPath(); err != nil {
		os.Exit(fail(err))
	}
	os.Exit(machine.Run(func(*registry.Registry) int {
		if err := makeKubeadmFolders(); err != nil {
			return fail(err)
		}
		return m.Run()
	}))
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "e2e:", err)
	return 1
}

func putProgramsOnPath() error {
	paths, err := tools.Install(context.Background(), "../tools", os.Stderr)
	if err != nil {
		return err
	}
	kubeadm, err := tools.InstallKubeadm(context.Background(), "../tools", os.Stderr)
	if err != nil {
		return err
	}
	folders := []string{filepath.Dir(paths.Etcd), filepath.Dir(paths.APIServer), filepath.Dir(kubeadm), os.Getenv("PATH")}
	return os.Setenv("PATH", strings.Join(folders, string(filepath.ListSeparator)))
}

// makeKubeadmFolders gives kubeadm its usual folders, empty. Overlays on their parents keep even the mount points off the host.
func makeKubeadmFolders() error {
	for _, folder := range []string{"/etc/kubernetes", "/var/lib/etcd"} {
		parent := filepath.Dir(folder)
		upper, work := filepath.Join("/run/overlays", folder, "upper"), filepath.Join("/run/overlays", folder, "work")
		if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)); err != nil {
			return err
		}
		if err := unix.Mount("overlay", parent, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s", parent, upper, work)); err != nil {
			return fmt.Errorf("mounting an overlay on %s: %w", parent, err)
		}
		if err := cmp.Or(os.MkdirAll(folder, 0o700), unix.Mount("tmpfs", folder, "tmpfs", 0, "mode=700")); err != nil {
			return fmt.Errorf("making %s: %w", folder, err)
		}
	}
	return nil
}
