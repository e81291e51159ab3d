/* The components of collectives that send all their data through the PML. The shim and the
 * `intact` command both include this file, so it holds only what is valid in C and in Rust. */
"basic,tuned,libnbc,self,inter"
