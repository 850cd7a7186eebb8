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

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor"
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
		link := filepath.Join(sandboxes, entry.Name(), userLink)
		text, err := os.Readlink(link)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		id, parseErr := strconv.ParseUint(text, 10, 32)
		if err != nil || parseErr != nil || id == 0 {
			return nil, fmt.Errorf("%s is damaged: it must be a symbolic link to the pod's UID; nothing was changed", link)
		}
		pod := types.UID(entry.Name())
		pool.owners[uint32(id)], pool.ids[pod] = pod, uint32(id)
	}
	return pool, nil
}

// assign starts its search at a hash of the pod's UID, so that a pod is unlikely
// to inherit the files that the one before it left in /tmp.
func (p *userPool) assign(pod types.UID, box sandbox) (uint32, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	id, assigned := p.ids[pod]
	start := uint64(crc32.ChecksumIEEE([]byte(pod)))
	for i := uint64(0); !assigned && i < p.size; i++ {
		id = uint32(p.first + (start+i)%p.size)
		assigned = p.owners[id] == ""
	}
	if !assigned {
		return 0, fmt.Errorf("all %d UIDs of VKUBELET_PROCESS_UID_RANGE are in use", p.size)
	}
	err := os.Symlink(strconv.FormatUint(uint64(id), 10), box.path(userLink))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return 0, err
	}
	p.owners[id], p.ids[pod] = pod, id
	return id, nil
}

// killAll ends every process of the pod's UID, however it got away from its container.
func (p *userPool) killAll(pod types.UID) error {
	p.mu.Lock()
	id, assigned := p.ids[pod]
	p.mu.Unlock()
	if !assigned {
		return nil
	}
	return keeper.KillUser(id)
}

func (p *userPool) release(pod types.UID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.owners, p.ids[pod])
	delete(p.ids, pod)
}

// containerUser is who a container of a root agent runs as. It always has the
// pod's own group, which is the key to the sandbox.
func containerUser(pod *v1.Pod, container *v1.Container, own uint32) *keeper.User {
	user := &keeper.User{UID: own, GID: own, Groups: []uint32{own}}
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
