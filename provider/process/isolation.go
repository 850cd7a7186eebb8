package process

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/process/confine"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// isolation is what this host lets the agent do to keep pods apart.
type isolation struct {
	// method is empty under root, whose pods have users of their own, and if the operator wants none.
	method confine.Method
	// cannotName says why a UID that the host does not know cannot be given a user name.
	cannotName error
}

// findIsolation tries each method on a real process, since kernels, security modules
// and container runtimes all have a say.
func findIsolation(ctx context.Context, agent agentUser, unconfined bool) (isolation, error) {
	const fix provider.Fix = "run the agent as root, which gives each pod a user of its own, or set VKUBELET_PROCESS_UNCONFINED=true"
	const danger = "pods would have the agent's user, and with it the node's key and each other's Secrets"
	switch {
	case runtime.GOOS != "linux" && (agent.isRoot() || unconfined):
		return isolation{cannotName: errors.New("only Linux has mount namespaces")}, nil
	case runtime.GOOS != "linux":
		return isolation{}, fmt.Errorf("%s, as only Linux can confine them: %w", danger, fix)
	case agent.isRoot():
		return isolation{cannotName: launch.Plan{Account: &launch.Account{Home: "/"}}.Try(ctx)}, nil
	case unconfined:
		return isolation{cannotName: errors.New("the agent is not root, and confines no pod")}, nil
	}
	noNamespaces := launch.Plan{Policy: &confine.Policy{Method: confine.Namespaces}, Account: &launch.Account{Home: "/"}}.Try(ctx)
	if noNamespaces == nil {
		return isolation{method: confine.Namespaces}, nil
	}
	noLandlock := launch.Plan{Policy: &confine.Policy{Method: confine.Landlock}}.Try(ctx)
	if noLandlock == nil {
		return isolation{method: confine.Landlock, cannotName: fmt.Errorf("the host allows no user namespace: %w", noNamespaces)}, nil
	}
	return isolation{}, fmt.Errorf("%s, as this host can confine them neither with a user namespace (%w) nor with Landlock (%w): %w",
		danger, noNamespaces, noLandlock, fix)
}

func (r *hostRuntime) confined() bool { return r.isolation.method != "" }

// hostPolicy is the part of the confinement that is the same for all pods.
func (r *hostRuntime) hostPolicy() *confine.Policy {
	// A folder that holds a secret is shown entry by entry, so pods miss what is later put
	// there. That is not worth it for a file that they cannot read anyway, or for the
	// packaged binary, which is public and lies among all the host's programs.
	secrets := slices.DeleteFunc(append(slices.Clone(r.settings.credentials), r.binary), func(path string) bool {
		return filepath.Dir(path) == "/usr/bin" || errors.Is(unix.Access(path, unix.R_OK), unix.EACCES)
	})
	return &confine.Policy{
		Method:   r.isolation.method,
		Secrets:  slices.Concat(secrets, r.ownFolders(), []string{r.host.StateDir}),
		Private:  absolute("/run/user", r.settings.runtimeDir),
		Homes:    absolute(r.settings.home, r.account.Home),
		Readable: slices.Concat(filepath.SplitList(string(r.settings.Path)), []string(r.settings.ReadablePaths)),
	}
}

func absolute(paths ...string) (clean []string) {
	for _, path := range paths {
		if filepath.IsAbs(path) {
			clean = append(clean, filepath.Clean(path))
		}
	}
	return clean
}

// isolate adds a container's confinement and its user's name to the plan.
func (r *hostRuntime) isolate(plan *launch.Plan, request supervisor.Request, volumes []mounted) {
	home := r.mountPointOf(request.Container)
	name := r.account.Name
	if plan.User != nil {
		name = ""
		if known, err := user.LookupId(fmt.Sprint(plan.User.UID)); err == nil {
			name = known.Username
		}
	}
	switch {
	case r.isolation.method == confine.Namespaces, name == "" && r.isolation.cannotName == nil:
		plan.Account = &launch.Account{Name: name, Home: home}
	case name == "" && request.Restarts == 0 && runtime.GOOS == "linux":
		r.host.Observer.Event(provider.Event{
			Pod: request.Pod, Container: request.Spec.Name, Warning: true, Reason: "UserHasNoName",
			Message: fmt.Sprintf("The container's user has no name, so ssh and whoami will fail: %v", r.isolation.cannotName),
		})
	}
	if !r.confined() {
		return
	}
	scratch := r.scratch(request.Pod)
	plan.Env = provider.WithDefaults(plan.Env, "TMPDIR="+scratch.tmp)
	plan.Policy = r.hostPolicy()
	plan.Policy.Temp = scratch.tmp
	plan.Policy.SharedMemory = scratch.shm
	plan.Policy.IPCNotes = r.layout.ipcNotes(request.Pod.UID)
	plan.Policy.Volumes = []confine.Volume{{Path: home}, {Path: r.messageFile(request.Container)}, {Path: scratch.tmp}}
	for _, volume := range volumes {
		plan.Policy.Volumes = append(plan.Policy.Volumes, confine.Volume{Path: volume.path, ReadOnly: volume.readOnly})
	}
}

// ownAccount asks the host's name service, of which a static binary would see only
// /etc/passwd. It is empty for a user that the host does not know.
func ownAccount(ctx context.Context) launch.Account {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	entry, _ := exec.CommandContext(ctx, "getent", "passwd", strconv.Itoa(os.Geteuid())).Output()
	if fields := strings.Split(string(entry), ":"); len(fields) == 7 {
		return launch.Account{Name: fields[0], Home: fields[5]}
	}
	return launch.Account{}
}

// reportIsolation logs how pods are confined and which folders they cannot use. It records an
// event for each adopted container that is not confined.
func (r *hostRuntime) reportIsolation(pods []supervisor.ActivePod) {
	log := r.host.Log
	if !r.confined() {
		if !r.agent.isRoot() {
			log.Warn("pods are not confined, so they can read the node's key and each other's Secrets", "setting", "VKUBELET_PROCESS_UNCONFINED")
		}
		return
	}
	log.Info("pods are confined", "method", r.isolation.method)
	for _, dir := range r.hostPolicy().Closed() {
		log.Warn("pods cannot use a folder, since it holds the agent's files or its home", "path", dir,
			"remedy", "keep those elsewhere; for /dev/shm, give the user a runtime folder with loginctl enable-linger")
	}
	for _, pod := range pods {
		for _, c := range pod.Containers {
			if plan, err := launch.Load(r.taskFile(c)); err == nil && plan.Policy == nil {
				r.host.Observer.Event(provider.Event{
					Pod: pod.Pod, Container: c.Spec.Name, Warning: true, Reason: "NotConfined",
					Message: "The container was started without confinement, and stays so until it restarts",
				})
			}
		}
	}
}
