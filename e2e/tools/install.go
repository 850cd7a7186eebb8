package tools

import (
	"bufio"
	"context"
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

func (c cache) fetchKubernetes(ctx context.Context, dir string) error {
	fmt.Fprintf(c.progress, "Installing Kubernetes %s from conda-forge into %s.\n", kubernetesVersion, c.dir)
	version := strings.TrimPrefix(kubernetesVersion, "v")
	return fetch(ctx, dir, "kubernetes-server="+version, "kubernetes-client="+version)
}

func fetch(ctx context.Context, dir string, args ...string) error {
	create := []string{"create", "--yes", "--quiet", "--prefix", dir, "--override-channels", "--channel", "conda-forge"}
	if out, err := command(ctx, "micromamba", append(create, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("micromamba: %w\n%s\nSet E2E_FROM_SOURCE=1 to do without it", err, out)
	}
	return nil
}

// unpackDeb does not install the package, which would need root and start a service.
func (c cache) unpackDeb(ctx context.Context, dir, name string) error {
	fmt.Fprintf(c.progress, "Unpacking Debian's package %s into %s.\n", name, c.dir)
	scratch := filepath.Dir(dir)
	download := command(ctx, "apt-get", "download", name)
	download.Dir = scratch
	if out, err := download.CombinedOutput(); err != nil {
		return fmt.Errorf("apt-get download: %w\n%s", err, out)
	}
	files, err := os.ReadDir(scratch)
	if err != nil {
		return err
	}
	for _, file := range files {
		if out, err := command(ctx, "dpkg-deb", "--extract", filepath.Join(scratch, file.Name()), dir).CombinedOutput(); err != nil {
			return fmt.Errorf("dpkg-deb: %w\n%s", err, out)
		}
	}
	return nil
}

func (c cache) buildEtcd(ctx context.Context, dir string) error {
	fmt.Fprintf(c.progress, "Building etcd %s into %s. This takes a minute or two, once.\n", etcdVersion, c.dir)
	etcd := filepath.Join(dir, "bin", "etcd")
	if err := c.build(ctx, "etcd", "-o", etcd); err != nil {
		return err
	}
	return checkVersion(etcd, etcdVersion)
}

func (c cache) buildKubernetes(ctx context.Context, dir string) error {
	fmt.Fprintf(c.progress, "Building Kubernetes %s into %s. This takes several minutes, once (ten or more on two cores).\n"+
		"With micromamba on PATH it is a download of seconds instead.\n", kubernetesVersion, c.dir)
	return c.buildCommands(ctx, dir, "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
}

// buildCommands builds some of Kubernetes' programs.
func (c cache) buildCommands(ctx context.Context, dir string, names ...string) error {
	var packages []string
	for _, name := range names {
		packages = append(packages, "k8s.io/kubernetes/cmd/"+name)
	}
	// Without these the programs call themselves v0.0.0.
	parts := strings.Split(strings.TrimPrefix(kubernetesVersion, "v"), ".")
	ldflags := []string{"-s -w"}
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		ldflags = append(ldflags, fmt.Sprintf("-X %[1]s.gitVersion=%[2]s -X %[1]s.gitMajor=%[3]s -X %[1]s.gitMinor=%[4]s",
			pkg, kubernetesVersion, parts[0], parts[1]))
	}
	bin := filepath.Join(dir, "bin")
	if err := c.buildPackages(ctx, "kubernetes", packages, "-ldflags", strings.Join(ldflags, " "), "-o", bin+string(filepath.Separator)); err != nil {
		return err
	}
	return checkVersion(filepath.Join(bin, names[0]), kubernetesVersion)
}

// build compiles the tools of one module.
func (c cache) build(ctx context.Context, module string, flags ...string) error {
	return c.buildPackages(ctx, module, []string{"tool"}, flags...)
}

// buildPackages counts the packages as they go by.
func (c cache) buildPackages(ctx context.Context, module string, patterns []string, flags ...string) error {
	module = filepath.Join(c.modules, module)
	list := command(ctx, "go", append([]string{"list", "-C", module, "-deps"}, patterns...)...)
	list.Stderr = c.progress // The downloads.
	packages, err := list.Output()
	if err != nil {
		return fmt.Errorf("go list: %w", err)
	}
	total := len(strings.Fields(string(packages)))

	build := command(ctx, "go", slices.Concat([]string{"build", "-C", module, "-v"}, flags, patterns)...)
	stderr, err := build.StderrPipe()
	if err != nil {
		return err
	}
	if err := build.Start(); err != nil {
		return err
	}
	importPath := regexp.MustCompile(`^[\w./~-]+$`)
	compiled, reported := 0, time.Now()
	for lines := bufio.NewScanner(stderr); lines.Scan(); {
		if !importPath.Match(lines.Bytes()) {
			fmt.Fprintln(c.progress, lines.Text())
			continue
		}
		compiled++
		if time.Since(reported) > 10*time.Second {
			fmt.Fprintf(c.progress, "  compiled %d of at most %d packages\n", compiled, total)
			reported = time.Now()
		}
	}
	if err := build.Wait(); err != nil {
		return fmt.Errorf("go build: %w", err)
	}
	return nil
}

func checkVersion(program, want string) error {
	info, err := buildinfo.ReadFile(program)
	if err != nil {
		return err
	}
	if info.Main.Version != want {
		return fmt.Errorf("its go.mod pins %s %s, but tools.go says %s", info.Main.Path, info.Main.Version, want)
	}
	return nil
}

// command interrupts rather than kills, so that the program stops its own children.
func command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}
