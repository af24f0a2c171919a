// Package mirror copies a file or directory from one machine, the source, to the same path on
// many nodes.
//
// The source's link may be slow, so it talks to one node only. Each request follows a route:
// every node passes the bytes on as it reads them, and the answers come back together.
//
//	source ──▶ node ──▶ node ──▶ node
//
// A copy is up to three such requests, or steps, for any number of files. Each begins with
// the manifest, which lists the files, directories and links.
//
//	survey   Which files are there already, with the right size?
//	compare  Which of those have the right checksum? The source and the nodes read at once.
//	deliver  Here is each file that some node needs, followed by its checksum.
//
// A node writes a file as a draft, which nobody can see, and publishes it once the checksum
// agrees. A node that fails goes on passing data. One that is lost cuts the route, and the
// source repeats the step for the nodes beyond it.
//
// A stamp identifies the files behind a path. Nodes with equal stamps are twins: they seem to
// share a file system. One of them writes, and the rest are then surveyed again, so that a
// wrong guess costs time and never a file.
package mirror
