package process

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// agentUser is who the agent runs as.
type agentUser struct {
	uid, gid int
	groups   []int
}

func currentUser() (agentUser, error) {
	groups, err := os.Getgroups()
	return agentUser{os.Geteuid(), os.Getegid(), groups}, err
}

func (u agentUser) isRoot() bool { return u.uid == 0 }

func (u agentUser) inGroup(gid int64) bool {
	return gid == int64(u.gid) || slices.Contains(u.groups, int(gid))
}

// userLink, in a sandbox, is a symbolic link whose text is the pod's own UID.
// Unlike a file, it cannot be found half written.
const userLink = "user"

// userPool gives each pod of a root agent a UID, and the GID of the same number,
// that no other pod has.
type userPool struct {
	first, size uint64
	// damaged are the pods whose link was found damaged.
	damaged []types.UID

	mu     sync.Mutex
	owners map[uint32]types.UID
	ids    map[types.UID]uint32
}

func loadUserPool(sandboxes string, first, last uint32) (*userPool, error) {
	pool := &userPool{
		first: uint64(first), size: uint64(last-first) + 1,
		owners: map[uint32]types.UID{}, ids: map[types.UID]uint32{},
	}
	entries, err := os.ReadDir(sandboxes)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		pod := types.UID(entry.Name())
		id, damaged := pool.recoverID(sandbox(filepath.Join(sandboxes, entry.Name())))
		if damaged {
			pool.damaged = append(pool.damaged, pod)
		}
		if id != 0 {
			pool.owners[id] = pod
			pool.ids[pod] = id
		}
	}
	return pool, nil
}

// recoverID returns a sandbox's UID, or zero if it has none. The sandbox's group is a
// second record of it, made before any process runs, from which a damaged link is made anew.
func (p *userPool) recoverID(box sandbox) (id uint32, damaged bool) {
	info, err := os.Lstat(box.path())
	if err != nil || !info.IsDir() {
		return 0, false
	}
	link := box.path(userLink)
	text, err := os.Readlink(link)
	linked, parseErr := strconv.ParseUint(text, 10, 32)
	// A group from outside the range may be anybody's, whose processes would end with the pod.
	if stat := info.Sys().(*syscall.Stat_t); stat.Uid == 0 && uint64(stat.Gid)-p.first < p.size {
		id = stat.Gid
	} else if parseErr == nil {
		id = uint32(linked)
	}
	if id != 0 && text == strconv.FormatUint(uint64(id), 10) || id == 0 && errors.Is(err, fs.ErrNotExist) {
		return id, false
	}
	// If the repair fails, the next agent finds the same UID in the same way.
	if os.RemoveAll(link) == nil && id != 0 {
		_ = linkUser(box, id)
	}
	return id, true
}

func linkUser(box sandbox, id uint32) error {
	return os.Symlink(strconv.FormatUint(uint64(id), 10), box.path(userLink))
}

// reportDamagedUsers logs the user links that were found damaged at start-up, and records their events.
func (r *hostRuntime) reportDamagedUsers(pods []supervisor.ActivePod) {
	if r.users == nil {
		return
	}
	for _, uid := range r.users.damaged {
		r.host.Log.Warn("replaced the damaged record of a pod's UID", "uid", uid)
		if i := slices.IndexFunc(pods, func(active supervisor.ActivePod) bool { return active.Pod.UID == uid }); i >= 0 {
			r.host.Observer.Event(provider.Event{
				Pod: pods[i].Pod, Warning: true, Reason: supervisor.ReasonDamagedRecord,
				Message: "The record of the pod's host user was damaged, and was replaced",
			})
		}
	}
}

// assign starts its search at a hash of the pod's UID, so that a pod is unlikely
// to inherit the files that the one before it left in /tmp.
func (p *userPool) assign(pod types.UID, box sandbox) (uint32, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	id, assigned := p.ids[pod]
	// The last number is the cacheGroup, which only a pod that is alone can have as its own.
	start, size := uint64(crc32.ChecksumIEEE([]byte(pod))), max(p.size-1, 1)
	for i := uint64(0); !assigned && i < size; i++ {
		id = uint32(p.first + (start+i)%size)
		assigned = p.owners[id] == ""
	}
	if !assigned {
		return 0, fmt.Errorf("all %d UIDs of VKUBELET_PROCESS_UID_RANGE are in use", size)
	}
	if err := linkUser(box, id); err != nil && !errors.Is(err, fs.ErrExist) {
		return 0, err
	}
	p.owners[id] = pod
	p.ids[pod] = id
	return id, nil
}

// podUser returns the pod's own UID. It has none if the agent is not root.
func (r *hostRuntime) podUser(pod types.UID) (id uint32, assigned bool) {
	if r.users == nil {
		return 0, false
	}
	r.users.mu.Lock()
	defer r.users.mu.Unlock()
	id, assigned = r.users.ids[pod]
	return id, assigned
}

// cacheGroup is the group that pods with a hostPath have in common.
func (p *userPool) cacheGroup() uint32 { return uint32(p.first + p.size - 1) }

// checkCacheGroup fails while another pod has that group as its own, since the group can read its sandbox.
func (p *userPool) checkCacheGroup(pod types.UID) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if owner := p.owners[p.cacheGroup()]; owner != "" && owner != pod {
		return fmt.Errorf("pods with a hostPath need the group %d, which the pod with the UID %s has until it ends", p.cacheGroup(), owner)
	}
	return nil
}

func (p *userPool) release(pod types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.owners, p.ids[pod])
	delete(p.ids, pod)
}

// containerUser is who a container of a root agent runs as. It always has the
// pod's own group, which gives it access to the sandbox.
func containerUser(pod *v1.Pod, container *v1.Container, own uint32) *proc.User {
	user := &proc.User{UID: own, GID: own, Groups: []uint32{own}}
	security := supervisor.Security(pod, container)
	if security.RunAsUser != nil {
		user.UID = uint32(*security.RunAsUser)
	}
	if security.RunAsGroup != nil {
		user.GID = uint32(*security.RunAsGroup)
	}
	user.Groups = append(user.Groups, supervisor.ExtraGroups(pod)...)
	return user
}
