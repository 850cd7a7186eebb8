// Package apptainer is the supervisor's runtime in a job's pod process, which is root of a user
// namespace that has one UID. There is no keeper: each run is a child of that process.
//
// # How a container starts
//
// This program runs twice on the way, and nothing of it stays.
//
//  1. The stage step is PID 1 of a new PID namespace, and has a mount namespace of its own. It
//     gathers the container's mounts under numbers, and turns into Apptainer. So no text of the
//     pod's is in Apptainer's arguments, and its FUSE helpers cannot outlive it.
//  2. Apptainer mounts the image under a writable layer, in a user namespace that maps the
//     container's UID and GID to the user. It adds /proc, /sys, /dev and the GPU's files.
//  3. The init step is Apptainer's command, and PID 1 of the container. It reads its plan from a
//     socket, unmounts what the site's configuration added, moves the mounts to their paths, gives
//     up its privileges and turns into the container's command.
//
// An exec joins the container's namespaces through nsenter, as a Go program cannot join a user
// namespace. The exec step then gives up its privileges and turns into the command.
package apptainer
