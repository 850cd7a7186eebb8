package devices

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/vkubelet/vkubelet/provider/records"
)

// assignment is the devices that one container has of one resource.
type assignment struct {
	Container string          `json:"container"`
	Resource  v1.ResourceName `json:"resource"`
	Devices   []Device        `json:"devices"`
	// Response is nil until the plugin has allocated the devices in this boot.
	Response *pluginapi.ContainerAllocateResponse `json:"response,omitempty"`
	// PreStart says that the plugin must be called before each start of the container.
	PreStart bool `json:"preStart,omitempty"`
}

// record has a checksum, since one wrong letter in an ID would free a device that is in use.
type record struct {
	Assignments json.RawMessage `json:"assignments"`
	Checksum    uint32          `json:"checksum"`
}

// store keeps two copies of each pod's assignments. Only the one in memory has the plugins'
// responses: after a reboot a plugin may have to set a device up again, or find it at another path.
type store struct {
	disk, memory records.Folder[record]
}

func newStore(disk, memory string) store {
	return store{disk: records.Folder[record](disk), memory: records.Folder[record](memory)}
}

func (s store) list() ([]types.UID, error) {
	uids := sets.New[types.UID]()
	for _, folder := range []records.Folder[record]{s.memory, s.disk} {
		if _, err := os.Stat(string(folder)); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		paths, err := folder.Open()
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			if uid, ok := strings.CutSuffix(filepath.Base(path), records.Suffix); ok {
				uids.Insert(types.UID(uid))
			}
		}
	}
	return sets.List(uids), nil
}

// load prefers the copy in memory, which is never the older. It mends a damaged copy from the other.
func (s store) load(uid types.UID) (assignments []assignment, found bool, damage error) {
	for _, folder := range []records.Folder[record]{s.disk, s.memory} {
		if read, err := readCopy(folder, uid); err == nil {
			assignments, found = read, true
		} else if !errors.Is(err, fs.ErrNotExist) {
			damage = errors.Join(damage, fmt.Errorf("%s: %w", folder.Path(uid), err))
		}
	}
	if found && damage != nil {
		damage = errors.Join(damage, s.save(uid, assignments))
	}
	return assignments, found, damage
}

func (s store) save(uid types.UID, assignments []assignment) error {
	if err := s.saveResponses(uid, assignments); err != nil {
		return err
	}
	lasting := slices.Clone(assignments)
	for i := range lasting {
		lasting[i].Response = nil
	}
	return writeCopy(s.disk, uid, lasting)
}

// saveResponses is save for assignments whose devices have been saved.
func (s store) saveResponses(uid types.UID, assignments []assignment) error {
	return writeCopy(s.memory, uid, assignments)
}

func (s store) remove(uid types.UID) error {
	return errors.Join(os.RemoveAll(s.disk.Path(uid)), os.RemoveAll(s.memory.Path(uid)))
}

func readCopy(folder records.Folder[record], uid types.UID) (assignments []assignment, err error) {
	saved, err := folder.Read(folder.Path(uid))
	if err != nil {
		return nil, err
	}
	if crc32.ChecksumIEEE(saved.Assignments) != saved.Checksum {
		return nil, errors.New("its checksum is wrong")
	}
	err = json.Unmarshal(saved.Assignments, &assignments)
	return assignments, err
}

func writeCopy(folder records.Folder[record], uid types.UID, assignments []assignment) error {
	data, err := json.Marshal(assignments)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(string(folder), 0o700); err != nil {
		return err
	}
	return folder.Save(uid, record{Assignments: data, Checksum: crc32.ChecksumIEEE(data)})
}
