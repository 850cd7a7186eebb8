package containerspec

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// Accounts is what an image says of its users.
type Accounts struct {
	// User is the image's choice, as user[:group].
	User string
	// Passwd and Group are the image's files of those names in /etc.
	Passwd, Group string
}

// User is who a container runs as.
type User struct {
	UID, GID uint32
	// Groups are the others that the image lists the user in.
	Groups []uint32
	Home   string
}

// FindUser takes the user and group from the pod, else from the image, and the rest from the
// image's account files. It enforces runAsNonRoot.
func FindUser(c supervisor.Container, accounts Accounts) (User, error) {
	security := supervisor.Security(c.Pod, c.Spec)
	name, group, _ := strings.Cut(accounts.User, ":")
	if fault := nonRootFault(security, name); fault != "" {
		return User{}, fmt.Errorf(`%s (pod: "%s_%s(%s)", container: %s)`, fault, c.Pod.Name, c.Pod.Namespace, c.Pod.UID, c.Spec.Name)
	}
	if uid := security.RunAsUser; uid != nil {
		name = strconv.FormatInt(*uid, 10)
		group = ""
	}
	if gid := security.RunAsGroup; gid != nil {
		group = strconv.FormatInt(*gid, 10)
	}
	lookUp := func(who string) (*user.ExecUser, error) {
		return user.GetExecUser(who, &user.ExecUser{Home: "/"}, strings.NewReader(accounts.Passwd), strings.NewReader(accounts.Group))
	}
	account, err := lookUp(name + ":" + group)
	if err != nil {
		return User{}, err
	}
	found := User{UID: uint32(account.Uid), GID: uint32(account.Gid), Home: account.Home}
	policy := ptr.Deref(supervisor.PodSecurity(c.Pod).SupplementalGroupsPolicy, v1.SupplementalGroupsPolicyMerge)
	// A look-up with a group skips the user's supplementary groups, so this one names only the user.
	if member, err := lookUp(name); err == nil && policy == v1.SupplementalGroupsPolicyMerge {
		for _, gid := range member.Sgids {
			found.Groups = append(found.Groups, uint32(gid))
		}
	}
	return found, nil
}

// nonRootFault says how the container breaks runAsNonRoot, if it does, in the kubelet's words.
func nonRootFault(security v1.SecurityContext, imageUser string) string {
	uid, notNumeric := strconv.ParseUint(imageUser, 10, 31)
	switch {
	case !ptr.Deref(security.RunAsNonRoot, false):
		return ""
	case security.RunAsUser != nil && *security.RunAsUser != 0:
		return ""
	case security.RunAsUser != nil:
		return "container's runAsUser breaks non-root policy"
	case imageUser != "" && notNumeric != nil:
		return fmt.Sprintf("container has runAsNonRoot and image has non-numeric user (%s), cannot verify user is non-root", imageUser)
	case uid == 0:
		return "container has runAsNonRoot and image will run as root"
	default:
		return ""
	}
}
