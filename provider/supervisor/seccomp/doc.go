// Package seccomp turns a short list of rules into a filter of Linux's system calls. libseccomp
// would need cgo.
package seccomp
