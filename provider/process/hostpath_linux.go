package process

import (
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"
)

// shareByDefault is `setfacl -d -m u::rwx,g::rwx,o::-`, where the file system has ACLs.
func shareByDefault(dir *os.File) error {
	const version, owner, group, others, noID = 2, 0x01, 0x04, 0x20, 1<<32 - 1
	type entry struct {
		tag, rights uint16
		id          uint32
	}
	acl, err := binary.Append(binary.LittleEndian.AppendUint32(nil, version), binary.LittleEndian,
		[]entry{{owner, 7, noID}, {group, 7, noID}, {others, 0, noID}})
	if err != nil {
		return err
	}
	return ignore(unix.EOPNOTSUPP, unix.Fsetxattr(int(dir.Fd()), "system.posix_acl_default", acl, 0))
}
