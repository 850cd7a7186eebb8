package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

const (
	crunVersion    = "1.27"
	runcVersion    = "1.4.1"
	pluginsVersion = "1.3.0"
)

// UseRuntimes puts crun and runc on this process's PATH, and the CNI plugins in its
// CNI_PATH: pinned ones where micromamba can fetch them, else the host's. Where
// there can be no containers, it does nothing.
func UseRuntimes(ctx context.Context, progress io.Writer) error {
	if isolate.Possible() != nil {
		return nil //nolint:nilerr // CheckContainers reports it.
	}
	path := append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/sbin", "/usr/sbin", "/sbin")
	plugins := append(filepath.SplitList(os.Getenv("CNI_PATH")), "/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni")
	if useConda() {
		dir, err := installRuntimes(ctx, progress)
		if err != nil {
			return err
		}
		path, plugins = slices.Insert(path, 0, filepath.Join(dir, "bin")), []string{filepath.Join(dir, "lib", "cni")}
	}
	if i := slices.IndexFunc(plugins, hasPlugins); i >= 0 {
		if err := os.Setenv("CNI_PATH", plugins[i]); err != nil {
			return err
		}
	}
	return os.Setenv("PATH", strings.Join(path, string(filepath.ListSeparator)))
}

func installRuntimes(ctx context.Context, progress io.Writer) (string, error) {
	root, err := cacheDir()
	if err != nil {
		return "", err
	}
	name := fmt.Sprintf("crun-%s-runc-%s-cni-%s", crunVersion, runcVersion, pluginsVersion)
	return cache{dir: root, progress: progress}.ensure(ctx, name, func(ctx context.Context, dir string) error {
		fmt.Fprintf(progress, "Installing crun, runc and the CNI plugins from conda-forge into %s.\n", root)
		// They find their libraries by an absolute path, which must be the final one.
		return fetch(ctx, dir, "--relocate-prefix="+filepath.Join(root, name),
			"crun="+crunVersion, "runc="+runcVersion, "cni-plugins="+pluginsVersion)
	})
}

func hasPlugins(dir string) bool {
	return exists(dir+"/bridge") && exists(dir+"/host-local") && exists(dir+"/portmap")
}

// CheckContainers says, after UseRuntimes, why containers cannot run here, or which
// of the other programs are missing.
func CheckContainers(programs ...string) error {
	if err := isolate.Possible(); err != nil {
		return err
	}
	missing := slices.DeleteFunc(append([]string{"iptables"}, programs...), onPath)
	if !onPath("crun") && !onPath("runc") && !slices.Contains(programs, "crun") {
		missing = append(missing, "crun (or runc)")
	}
	if !hasPlugins(os.Getenv("CNI_PATH")) {
		missing = append(missing, "the CNI plugins (containernetworking-plugins)")
	}
	if len(missing) > 0 {
		return errors.New("install " + strings.Join(missing, ", "))
	}
	return nil
}

// CheckContainerTests is CheckContainers for all that the tests use.
func CheckContainerTests() error { return CheckContainers("crun", "runc", "busybox", "ip", "nft") }

// Skip is SkipTests for those that run containers.
func Skip(why error) int { return SkipTests("the tests that run containers", why) }

// SkipTests says loudly that tests cannot run, and returns the exit code for it: a
// failure if E2E_REQUIRE_CONTAINERS is set.
func SkipTests(which string, why error) int {
	if os.Getenv("E2E_REQUIRE_CONTAINERS") != "" {
		fmt.Fprintf(os.Stderr, "E2E_REQUIRE_CONTAINERS is set, but %s cannot run: %v\n", which, why)
		return 1
	}
	fmt.Fprintf(os.Stderr, "\n*** WARNING: SKIPPING %s: %v. ***\n\n", which, why)
	return 0
}

func onPath(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}
