//go:build linux

package container

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/moby/sys/user"
	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// accountFileLimit is far above any real /etc/passwd.
const accountFileLimit = 10 << 20

// setUser takes the user and group from the pod, else from the image, and the
// rest from the image's account files.
func (b *builder) setUser() error {
	name, group, _ := strings.Cut(b.rootfs.Config.User, ":")
	if err := b.checkNonRoot(name); err != nil {
		return err
	}
	if uid := b.security.RunAsUser; uid != nil {
		name, group = strconv.FormatInt(*uid, 10), ""
	}
	if gid := b.security.RunAsGroup; gid != nil {
		group = strconv.FormatInt(*gid, 10)
	}
	passwd, err := readInRoot(b.rootfs.Path, "/etc/passwd")
	if err != nil {
		return err
	}
	groups, err := readInRoot(b.rootfs.Path, "/etc/group")
	if err != nil {
		return err
	}
	lookUp := func(who string) (*user.ExecUser, error) {
		return user.GetExecUser(who, &user.ExecUser{Home: "/"}, bytes.NewReader(passwd), bytes.NewReader(groups))
	}
	account, err := lookUp(name + ":" + group)
	if err != nil {
		return err
	}
	ofVolumes, err := b.box.volumeGroups()
	if err != nil {
		return err
	}
	gids := slices.Concat([]uint32{uint32(account.Gid)}, supervisor.ExtraGroups(b.Pod), ofVolumes)
	policy := ptr.Deref(supervisor.PodSecurity(b.Pod).SupplementalGroupsPolicy, v1.SupplementalGroupsPolicyMerge)
	// Naming a group makes the look-up skip the user's memberships, so it is done without.
	if member, err := lookUp(name); err == nil && policy == v1.SupplementalGroupsPolicyMerge {
		for _, gid := range member.Sgids {
			gids = append(gids, uint32(gid))
		}
	}
	slices.Sort(gids)
	b.spec.Process.User = specs.User{UID: uint32(account.Uid), GID: uint32(account.Gid), AdditionalGids: slices.Compact(gids)}
	b.spec.Process.Env = provider.WithDefaults(b.spec.Process.Env, "HOME="+account.Home)
	return nil
}

// checkNonRoot has the kubelet's wording.
func (b *builder) checkNonRoot(imageUser string) error {
	uid, notNumeric := strconv.ParseUint(imageUser, 10, 31)
	var fault string
	switch {
	case !ptr.Deref(b.security.RunAsNonRoot, false):
		return nil
	case b.security.RunAsUser != nil && *b.security.RunAsUser != 0:
		return nil
	case b.security.RunAsUser != nil:
		fault = "container's runAsUser breaks non-root policy"
	case imageUser != "" && notNumeric != nil:
		fault = fmt.Sprintf("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root", imageUser)
	case uid == 0:
		fault = "container has runAsNonRoot and image will run as root"
	default:
		return nil
	}
	return fmt.Errorf(`%s (pod: "%s_%s(%s)", container: %s)`, fault, b.Pod.Name, b.Pod.Namespace, b.Pod.UID, b.Spec.Name)
}

// readInRoot reads an image's file, which may be a link, a device or endless. A missing one is empty.
func readInRoot(root, name string) ([]byte, error) {
	handle, err := pathrs.OpenInRoot(root, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer handle.Close()
	if info, err := handle.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > accountFileLimit {
		return nil, fmt.Errorf("the image's %s is not a regular file of up to %d bytes", name, accountFileLimit)
	}
	file, err := os.Open(descriptorPath(handle.Fd()))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

func statusUser(who specs.User) *v1.ContainerUser {
	linux := &v1.LinuxContainerUser{UID: int64(who.UID), GID: int64(who.GID)}
	for _, gid := range who.AdditionalGids {
		linux.SupplementalGroups = append(linux.SupplementalGroups, int64(gid))
	}
	return &v1.ContainerUser{Linux: linux}
}
